"""`rankscope run` puts this folder on PYTHONPATH, so every Python that the job starts runs this.

That may be any Python, with or without rankscope, so it needs only the standard library.
"""

import importlib
import os
import sys


def _arm() -> None:
    if not os.environ.get("RANKSCOPE_RUN_ID"):
        return
    try:
        importlib.import_module("rankscope.autostart").arm()
    except Exception as error:
        if "RANK" in os.environ:
            sys.stderr.write(
                f"rankscope: cannot record {sys.executable} ({error}). "
                "Is rankscope installed for it? Training goes on without it.\n"
            )


def _run_the_users_own() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    ours = sys.modules.pop("sitecustomize")
    try:
        importlib.import_module("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


try:
    _run_the_users_own()  # first, since it may be what makes rankscope importable
finally:
    _arm()
