"""Stacks of other processes through py-spy, which needs no help from them."""

import json
import shutil
import subprocess
import sysconfig
from pathlib import Path
from typing import Any

from rankscope.core.errors import RankscopeError

_TIME_LIMIT_S = 20
_DEEPEST = 96
_MOST_THREADS = 32

HOW_TO_ALLOW = (
    "py-spy was refused ptrace. Allow it with `sysctl kernel.yama.ptrace_scope=0`, "
    "or in a container with the SYS_PTRACE capability."
)


class PySpyError(RankscopeError):
    pass


def dump_threads(pid: int, *, native: bool) -> list[dict[str, Any]]:
    """Each thread's `pid`, `id`, `name` and `frames`. Only native frames pause the process."""
    try:
        threads = _run(pid, "--native" if native else "--nonblocking")
    except PySpyError as error:
        if not native or str(error) == HOW_TO_ALLOW:
            raise
        threads = _run(pid, "--nonblocking")  # unwinding fails where Python's frames do not
    return [
        {
            "pid": pid,
            # Without a pause, py-spy cannot learn the kernel's id of a thread on older Pythons.
            "id": thread.get("os_thread_id")
            or (pid if thread.get("thread_name") == "MainThread" else thread["thread_id"] % 2**31),
            "name": thread.get("thread_name") or "",
            "frames": [_frame(frame) for frame in thread["frames"][:_DEEPEST]],
        }
        for thread in sorted(threads, key=lambda one: one.get("os_thread_id") != pid)[
            :_MOST_THREADS
        ]
    ]


def _frame(frame: dict[str, Any]) -> list[object]:
    file = frame["filename"]
    is_python = file.endswith((".py", ">")) and not frame.get("module")
    name = frame["name"].rpartition(".")[2] if is_python else frame["name"]  # as the sampler has it
    return [file, frame["line"], name[:200], not is_python]


def _run(pid: int, mode: str) -> Any:
    beside_us = Path(sysconfig.get_path("scripts"), "py-spy")
    program = str(beside_us) if beside_us.exists() else shutil.which("py-spy")
    if not program:
        raise PySpyError("py-spy is not installed: pip install py-spy")
    try:
        done = subprocess.run(
            [program, "dump", "--json", "--full-filenames", mode, "--pid", str(pid)],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIME_LIMIT_S,
        )
        if done.returncode == 0:
            return json.loads(done.stdout)
    except (OSError, ValueError, subprocess.TimeoutExpired) as error:
        raise PySpyError(f"py-spy failed on process {pid}: {error}") from error
    if any(sign in done.stderr.lower() for sign in ("permission denied", "not permitted")):
        raise PySpyError(HOW_TO_ALLOW)
    raise PySpyError(f"py-spy failed on process {pid}: {done.stderr.strip().partition(chr(10))[0]}")
