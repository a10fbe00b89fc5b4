"""The one recording session of this process, however it was started."""

import atexit
import contextlib
import os
import sys
from typing import TYPE_CHECKING

from rankscope import catalog
from rankscope.core.capture.settings import Settings
from rankscope.core.errors import UsageError

if TYPE_CHECKING:
    from rankscope.core.capture.session import Session

current: "Session | None" = None
_by_folder: "dict[str, Session]" = {}
_inherited: "list[Session]" = []
_warned: set[str] = set()


def check_names(settings: Settings) -> None:
    sources = catalog.sources()
    sanitizers = [*(source.name for source in sources if source.is_sanitizer), "all"]
    for what, given, known in (
        ("sanitizer", settings.sanitize, sanitizers),
        ("source", settings.disable, [source.name for source in sources]),
    ):
        if unknown := [name for name in given if name not in known]:
            raise UsageError(f"unknown {what} {unknown[0]!r}; choose from {', '.join(known)}")


def begin(settings: Settings) -> "Session | None":
    """Never raises: a job that cannot be recorded is warned once, and trains on."""
    global current
    try:
        if sys.platform != "linux":
            raise OSError("recording needs Linux")
        from rankscope.core.capture.session import Session

        sources = catalog.sources()
        while _inherited:
            _inherited.pop().stop()
        if settings.output not in _by_folder or not _by_folder[settings.output].path.exists():
            _by_folder[settings.output] = Session(settings)
        current = _by_folder[settings.output]
        current.start(settings, sources)
    except Exception as error:
        cause = getattr(error, "strerror", None) or error
        warn_once(f"cannot record into {settings.output}: {cause}. Training goes on without it.")
        end()
    return current


def end() -> None:
    global current
    session, current = current, None
    if session:
        with contextlib.suppress(Exception):
            session.stop()


def warn_once(message: str) -> None:
    # Not `warnings`, which the job may have turned into errors.
    if message not in _warned:
        _warned.add(message)
        with contextlib.suppress(Exception):
            print(f"rankscope: {message}", file=sys.stderr, flush=True)


def finish_at_exit() -> None:
    """The hooks and the heartbeat stay, because a job can still hang or crash while it exits."""
    if current and current.active:
        # A replaced `sys.excepthook` may not have called ours.
        error = getattr(sys, "last_value", None)
        if error is not None and not hasattr(sys, "ps1"):
            current.raised.emit(error)
        current.finish_at_exit()


def _forget_in_child() -> None:
    global current
    if current:
        current.mute()
        _inherited.append(current)
    current = None
    _by_folder.clear()


atexit.register(finish_at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
