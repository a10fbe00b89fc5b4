"""Makes sure that the ranks of one run and output folder have one watcher on each host."""

import contextlib
import os
from pathlib import Path
from typing import BinaryIO

from rankscope.core.capture import placement


def take_host_lock(real_output: Path, run_id: str | None) -> BinaryIO | None:
    """None if a watcher has it. It is held until the file is closed."""
    import fcntl  # absent where only analysis is possible

    path = _lock_path(real_output, run_id)
    lock = path.open("ab")
    with contextlib.suppress(BlockingIOError, FileNotFoundError):
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.path.samestat(os.fstat(lock.fileno()), path.stat()):
            return lock
    lock.close()
    return None


def remove_host_lock(path: str) -> None:
    """Only its holder may."""
    with contextlib.suppress(OSError):
        os.unlink(path)


def has_watcher(real_output: Path, run_id: str | None) -> bool:
    """It removes the lock that a killed watcher has left."""
    if not _lock_path(real_output, run_id).exists():
        return False
    lock = take_host_lock(real_output, run_id)
    if lock:
        with lock:
            remove_host_lock(lock.name)
    return lock is None


def _lock_path(real_output: Path, run_id: str | None) -> Path:
    return placement.host_path(f"{real_output}:{run_id}").with_suffix(".lock")
