"""Makes sure that the ranks of one run and output folder have one watcher on each host."""

import contextlib
import os
from pathlib import Path
from typing import BinaryIO

from rankscope.core.capture import placement


def take_host_lock(real_output: Path, run_id: str | None) -> BinaryIO | None:
    """None if a watcher has it. It is held until the file is closed."""
    return _take(_lock_path(real_output, run_id))


def _take(path: Path) -> BinaryIO | None:
    import fcntl  # absent where only analysis is possible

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


def has_watcher(real_output: Path, run_id: str | None, host: str | None) -> bool:
    """It removes the lock that a killed watcher has left."""
    path = _lock_path(real_output, run_id, host)
    if not path.exists():
        return False
    lock = _take(path)
    if lock:
        with lock:
            remove_host_lock(lock.name)
    return lock is None


def _lock_path(real_output: Path, run_id: str | None, host: str | None = None) -> Path:
    return placement.host_path(f"{real_output}:{run_id}", host).with_suffix(".lock")
