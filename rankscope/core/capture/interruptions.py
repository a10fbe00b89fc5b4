"""Tells the job's own exceptions from ours.

Python runs a signal handler in whatever code is running, also in our hooks. What it raises there,
such as a `TimeoutError` or a `Preempted`, is the job's and must reach it.
"""

import contextlib
import inspect
import signal
import traceback
from collections.abc import Iterator
from types import FrameType


def is_interruption(error: BaseException) -> bool:
    if not isinstance(error, Exception):
        return True
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    codes = [getattr(getattr(one, "func", one), "__code__", None) for one in handlers]
    # A handler may have removed itself, or deleted its arguments, but hardly both.
    return any(
        frame.f_code in codes or _was_handed_its_caller(frame)
        for frame, _ in traceback.walk_tb(error.__traceback__)
    )


@contextlib.contextmanager
def contained() -> Iterator[None]:
    """Suppresses our own errors."""
    try:
        yield
    except Exception as error:
        if is_interruption(error):
            raise


def _was_handed_its_caller(frame: FrameType) -> bool:
    names, rest, _, values = inspect.getargvalues(frame)
    extra = values.get(rest or "")
    arguments = [*map(values.get, names), *(extra if isinstance(extra, tuple) else ())]
    return frame.f_back is not None and any(one is frame.f_back for one in arguments)
