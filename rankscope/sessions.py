"""The one recording session of this process, however it was started."""

import atexit
import dataclasses
import functools
import os
import sys
from typing import TYPE_CHECKING

from rankscope import catalog
from rankscope.core.capture.interruptions import contained, is_interruption
from rankscope.core.capture.settings import Settings
from rankscope.core.errors import UsageError

if TYPE_CHECKING:
    from rankscope.core.capture.session import Session

_MOST_OPEN_DUMPS = 8  # each holds a descriptor, and a job may record every epoch into a new folder

current: "Session | None" = None
_by_folder: "dict[str, Session]" = {}
"""The least recently used first."""
_inherited: "list[Session]" = []
_warned: set[str] = set()
_sources = functools.cache(catalog.sources)


def sanitizer_names() -> list[str]:
    return [*(source.name for source in _sources() if source.is_sanitizer), "all"]


def check_names(settings: Settings) -> None:
    for what, given, known in (
        ("sanitizer", settings.sanitize, sanitizer_names()),
        ("source", settings.disable, [source.name for source in _sources()]),
    ):
        if unknown := [name for name in given if name not in known]:
            raise UsageError(f"unknown {what} {unknown[0]!r}; choose from {', '.join(known)}")


def begin(settings: Settings) -> "Session | None":
    """A job that cannot be recorded is warned once, and trains on."""
    global current
    was_recording = current is not None
    try:
        if sys.platform != "linux":
            raise OSError("recording needs Linux")
        sources = _sources()
        while _inherited:
            _inherited.pop().stop()
        current = current or _session_for(settings)
        current.start(settings, sources)
    except BaseException as error:
        if is_interruption(error):
            if not was_recording:
                end()
            raise
        cause = getattr(error, "strerror", None) or error
        warn_once(f"cannot record into {settings.output}: {cause}. Training goes on without it.")
        end()
    return current


def begin_from_environment() -> "Session | None":
    try:
        settings = Settings.from_environment()
    except ValueError as error:
        warn_once(f"{error}. Training goes on without being recorded.")
        return None
    output = os.path.abspath(settings.output)  # the job may change its directory
    return begin(dataclasses.replace(settings, output=output))


def _session_for(settings: Settings) -> "Session":
    from rankscope.core.capture.session import Session

    # On a free-threaded Python that import has turned the GIL on, unless it is forced off.
    if not getattr(sys, "_is_gil_enabled", lambda: True)():
        raise OSError("recording needs the GIL, which PYTHON_GIL=0 or -X gil=0 keeps off")
    known = _by_folder.pop(settings.output, None)
    if known and not known.path.exists():
        known.recorder.close()
        known = None
    session = _by_folder[settings.output] = known or Session(settings)
    if len(_by_folder) > _MOST_OPEN_DUMPS:
        _by_folder.pop(next(iter(_by_folder))).recorder.close()
    return session


def end() -> None:
    global current
    session, current = current, None
    if session:
        with contained():
            session.stop()


def warn_once(message: str) -> None:
    # Not `warnings`, which the job may have turned into errors.
    if message not in _warned:
        _warned.add(message)
        with contained():
            print(f"rankscope: {message}", file=sys.stderr, flush=True)


def finish_at_exit(status: object = None) -> None:
    """The hooks and the heartbeat stay, because a job can still hang or crash while it exits."""
    if current and current.active:
        current.finish_at_exit(status & 255 if isinstance(status, int) else -1)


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
