"""Work on a folder or a server that may stop answering, for those who must not stop with it."""

import _thread
import errno
import os
import signal
import time
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_PATIENCE_S = 4


class Stalled(OSError):
    def __init__(self) -> None:
        super().__init__(errno.ETIMEDOUT, "its filesystem does not answer")


def unless_stalled(place: Hashable, work: Callable[[], T]) -> T:
    """Raises `Stalled` and leaves the work behind, once it has stood still for some seconds.

    Until that work has ended, further calls for that place raise at once.
    """
    if is_stalled(place):
        raise Stalled
    errand = _Errand(work)
    # By its processor time, so that work that is merely long, or a busy host, is no stall.
    used, still_for = -1, 0
    while not errand.unfinished.acquire(timeout=1):
        used, earlier = errand.processor_ns(), used
        still_for = still_for + 1 if used == earlier else 0
        if still_for == _PATIENCE_S:
            _abandoned[place] = errand
            raise Stalled
    if errand.error:
        raise errand.error
    return errand.result


def is_stalled(place: Hashable) -> bool:
    return place in _abandoned and _abandoned[place].unfinished.locked()


class _Errand(Generic[T]):
    """On a bare thread, which the job's `threading` does not list and its exit does not await."""

    result: T

    def __init__(self, work: Callable[[], T]) -> None:
        self.error: BaseException | None = None
        self.unfinished = _thread.allocate_lock()
        self._clock: int | None = None
        self.unfinished.acquire()
        # A thread inherits the mask, and must not take a signal that is meant for the job.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
        try:
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            _thread.start_new_thread(self._run, (work,))
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def processor_ns(self) -> int:
        try:
            return (
                time.monotonic_ns() if self._clock is None else time.clock_gettime_ns(self._clock)
            )
        except OSError:  # it has just ended
            return time.monotonic_ns()

    def _run(self, work: Callable[[], T]) -> None:
        try:
            self._clock = time.pthread_getcpuclockid(_thread.get_ident())
            self.result = work()
        except BaseException as error:
            self.error = error
        finally:
            self.unfinished.release()


_abandoned: dict[Hashable, _Errand[Any]] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandoned.clear)
