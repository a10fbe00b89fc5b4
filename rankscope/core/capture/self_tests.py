"""Tries risky native hooks in a throw-away process first, once for each installation."""

import contextlib
import fcntl
import hashlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

IN_SELF_TEST = "RANKSCOPE_IN_SELF_TEST"
_TIME_LIMIT_S = 45
"""Below the default hang-after, or the ranks of other hosts would blame this one."""
_FAILURE_KEPT_S = 900
"""Long enough for the ranks that wait their turn. The cause may pass, such as a busy host."""
_JOB_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_", "TORCHELASTIC_")
"""Prefixes. The first also covers our own settings, so that the test runs with the defaults."""


def cached_self_test(module: str, installation: str) -> str | None:
    """Why `python -m module` fails here, or None. It runs again when `installation` changes."""
    from rankscope import _native

    if module in os.environ.get(IN_SELF_TEST, "").split():
        return None
    key = f"{module} {installation} {sys.executable} {os.stat(_native.__file__).st_mtime_ns}"
    with _cache_file(hashlib.sha256(os.fsencode(key)).hexdigest()[:24]).open("a+") as cache:
        with contextlib.suppress(OSError):  # some cluster filesystems have no locks
            fcntl.flock(cache, fcntl.LOCK_EX)  # a host's ranks start together; one of them runs it
        cache.seek(0)
        problem: str | None
        with contextlib.suppress(ValueError, TypeError):
            problem, tested_at = json.load(cache)
            if problem is None or abs(time.time() - tested_at) < _FAILURE_KEPT_S:
                return None if problem is None else str(problem)
        problem = run_self_test(module, CUDA_VISIBLE_DEVICES="")  # the GPUs are the job's
        cache.truncate(0)
        json.dump([problem, time.time()], cache)
        return problem


def _cache_file(name: str) -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    path = Path(home, "rankscope", f"self-test-{name}.json")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    except OSError:  # containers often have no writable home
        from rankscope.core.capture.placement import host_folder

        return host_folder(Path(tempfile.gettempdir())) / path.name
    return path


def run_self_test(module: str, **variables: str) -> str | None:
    """Why `python -m module` fails here, or None."""
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(_JOB_VARIABLES)
    }
    # The job may have found its torch through a relative path, or one that it added itself.
    environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    environment[IN_SELF_TEST] = f"{os.environ.get(IN_SELF_TEST, '')} {module}"
    with tempfile.TemporaryDirectory() as scratch:
        try:
            result = subprocess.run(
                [sys.executable, "-m", module],
                env={**environment, **variables},
                cwd=scratch,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=_TIME_LIMIT_S,
            )
        except subprocess.TimeoutExpired:
            return f"its self-test took over {_TIME_LIMIT_S} s"
    if result.returncode == 0:
        return None
    last_words = result.stderr.strip().rpartition("\n")[2][:200]
    return f"its self-test ended with status {result.returncode}: {last_words}".rstrip(": ")
