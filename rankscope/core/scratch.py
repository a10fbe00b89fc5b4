"""Files that are private and appear whole, and scratch that a signal does not leave behind."""

import contextlib
import errno
import os
import shutil
import signal
import tempfile
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

_STOP_SIGNALS = ("SIGTERM", "SIGHUP")
_NEW_FILE = os.O_RDWR | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
_scratch: set[Path] = set()


@contextlib.contextmanager
def private_file(target: Path, *, replace: bool = True, unique: str = "") -> Iterator[BinaryIO]:
    """Only its owner can read it, and it gets its name once it is whole. No link is followed.

    Callers that take turns may share a `unique`, so that each removes what a killed one has left.
    """
    partial = target.with_name(f".rankscope-{unique or os.urandom(8).hex()}.partial")
    _scratch.add(partial)
    try:
        partial.unlink(missing_ok=True)
        descriptor = _nameless_file(target.parent)
        is_nameless = descriptor is not None
        if descriptor is None:
            descriptor = os.open(partial, _NEW_FILE, 0o600)
        with open(descriptor, "r+b") as file:
            yield file
            file.flush()
            if is_nameless:  # without a `dir_fd`, `link` would not follow the link in /proc
                os.link(f"/proc/self/fd/{descriptor}", partial, src_dir_fd=descriptor)
        if replace:
            partial.replace(target)
        else:
            _name_without_replacing(partial, target)
    finally:
        _remove(partial)


def scratch_folder(owner: object) -> Path:
    """It lasts as long as `owner` does."""
    folder = Path(tempfile.mkdtemp(prefix="rankscope-"))
    _scratch.add(folder)
    weakref.finalize(owner, _remove, folder)
    return folder


def remove_scratch() -> None:
    for path in list(_scratch):
        _remove(path)


@contextlib.contextmanager
def removing_scratch_on_signals() -> Iterator[None]:
    """For our own programs only. In a job, a Python handler would delay its death."""
    numbers = [getattr(signal, name) for name in _STOP_SIGNALS if hasattr(signal, name)]
    fatal = [number for number in numbers if signal.getsignal(number) is signal.SIG_DFL]
    if threading.current_thread() is not threading.main_thread():
        fatal = []
    for number in fatal:
        signal.signal(number, _remove_scratch_and_die)
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)


def _remove_scratch_and_die(number: int, _: object) -> None:
    signal.signal(number, signal.SIG_DFL)
    remove_scratch()
    signal.raise_signal(number)
    os._exit(128 + number)  # a container's process 1 does not die of it


def _nameless_file(folder: Path) -> int | None:
    """Such a file is not left behind by a kill, nor in the way of whoever deletes the folder."""
    if hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # not every filesystem has them
            return os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o600)
    return None


def _name_without_replacing(partial: Path, target: Path) -> None:
    try:
        os.link(partial, target)
    except OSError:  # the name is taken, or the filesystem has no hard links
        if os.path.lexists(target):
            raise FileExistsError(errno.EEXIST, "it exists already") from None
        partial.replace(target)


def _remove(path: Path) -> None:
    if path in _scratch:  # it is not, in a forked child
        with contextlib.suppress(OSError):
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink()
        _scratch.discard(path)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_scratch.clear)
