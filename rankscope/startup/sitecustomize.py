"""`rankscope run` puts this folder on PYTHONPATH, so every Python that the job starts runs this.

That may be any Python, however old and with or without rankscope. So this has no annotations,
imports nothing that is not already loaded, and prints nothing.
"""

import os
import sys


def _arm():  # type: () -> None
    # Launchers that pass on only some variables, as DeepSpeed's, keep those that begin with PYTHON.
    carried = os.environ.get("PYTHON_RANKSCOPE")
    if carried and "RANKSCOPE_RUN_ID" not in os.environ:
        for variable in bytes.fromhex(carried).split(b"\0"):
            name, _, value = variable.partition(b"=")
            os.environb.setdefault(name, value)
    if not os.environ.get("RANKSCOPE_RUN_ID"):
        return
    path, modules = sys.path, set(sys.modules)
    library = os.path.dirname(os.__file__)
    sys.path = [library, os.path.join(library, "lib-dynload")] + path  # noqa: RUF005
    try:
        from rankscope import autostart
        from rankscope.core.capture import shadowing

        autostart.arm()
    finally:
        sys.path = path
    shadowing.set_aside(set(sys.modules) - modules)


def _run_the_users_own():  # type: () -> None
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


try:
    _run_the_users_own()  # first, since it may be what makes rankscope importable
finally:
    try:  # noqa: SIM105
        _arm()
    except Exception:  # `run` says at the end if nothing was recorded
        pass
