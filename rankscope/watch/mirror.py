"""Keeps a copy of one dump in the output folder, where the dump itself does not lie."""

import math
from collections.abc import Callable
from pathlib import Path

from rankscope.core.capture.stalls import unless_stalled
from rankscope.core.dump.snapshots import write_snapshot
from rankscope.watch.clock import Clock
from rankscope.watch.live_copy import LiveCopy

_COPY_EVERY_S = 30.0
_COPY_IN_TROUBLE_S = 3.0
_STATUS_EVERY_S = 1.0


class Mirror:
    """It raises OSError while the folder is full or does not answer, and tries again later."""

    def __init__(self, target: Path, clock: Clock, *, was_deleted: bool = False) -> None:
        self._clock = clock
        self.target = target
        self._copy = LiveCopy(target)
        self._lost_while_recording = was_deleted
        self._copied_at = self._status_at = -math.inf
        # Whoever deletes the folder may not have finished, and a new file would make that fail.
        self._tried_at = self._clock.now() if was_deleted else -math.inf

    def hurry(self) -> None:
        self._tried_at = -math.inf

    def follow(self, source: Path, active_at: float, *, settled: bool, is_recording: bool) -> None:
        now = self._clock.now()
        age = now - self._tried_at
        is_current = self._copied_at > active_at and self._copied_at >= self._tried_at
        if is_current and not is_recording:
            return
        if age >= _COPY_EVERY_S or (not is_current and settled and age >= _COPY_IN_TROUBLE_S):
            self._tried_at = now
            try:
                self._do(lambda: self._copy.update(source))
            except FileNotFoundError:  # the job may be about to make the folder itself
                self._lost_while_recording |= is_recording
            else:
                self._copied_at = self._status_at = now
        elif is_current and now - self._status_at >= _STATUS_EVERY_S:
            self._copied_at, copied_at = -math.inf, self._copied_at  # not current if this fails
            self._do(lambda: self._copy.update(source, status_only=True))
            self._copied_at, self._status_at = copied_at, now

    def complete(self, source: Path, *, was_recording: bool) -> bool:
        """For a process that has ended. Whether there is nothing more to do."""

        def copy() -> None:
            # A folder that was deleted after the recording, such as a temporary one, stays so.
            if was_recording or self._lost_while_recording:
                self.target.parent.mkdir(parents=True, exist_ok=True)
            if self.target.parent.exists():
                write_snapshot(source, self.target, is_live=False)

        if self._clock.now() - self._tried_at < _COPY_IN_TROUBLE_S:
            return False
        self._tried_at = self._clock.now()
        self._do(copy)
        return True

    def _do(self, work: Callable[[], None]) -> None:
        unless_stalled(self.target.parent, work)
