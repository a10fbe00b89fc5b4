"""The whole run's history of what the process uses, and the beat to which other sources sample."""

import threading
import time
from typing import TYPE_CHECKING

from rankscope.core.capture.events import Signal
from rankscope.core.capture.rings import RecordRing
from rankscope.core.capture.step_signal import Pause
from rankscope_sanitizer.memory.capture import process_usage
from rankscope_sanitizer.memory.capture.free_heap import FreeHeap
from rankscope_sanitizer.memory.capture.pace import Pace
from rankscope_sanitizer.memory.capture.rising import Rising
from rankscope_sanitizer.memory.capture.thinning import Thinning
from rankscope_sanitizer.memory.notes import Descriptors

if TYPE_CHECKING:
    from rankscope.core.capture.session import Session

BEFORE_STEPS = -(1 << 30)
"""A turn is a step that was seen, from 1. Until the first, it is a collective, from here."""

_SHARE_OF_TIME = 0.001
_OUTSIDE_RISE_BYTES = 3 << 20
_LIMITS_HOLD_FOR_S = 10.0
_FIRST_DESCRIPTORS_TO_NOTE = 32
_COLUMNS = (
    "time:tick,turn:i4,step:i4,tensors:i8,resident:i8,anonymous:i8,shared:i8,descriptors:i8,"
    "threads:i8,resident_limit:i8,shared_limit:i8,descriptors_limit:i8,threads_limit:i8,"
    "own_shared:i8,private:i8,free_heap:i8,writable:i8,mapped:i8,device_blocks:i8,"
    "step_turnover:i8,backward_turnover:i8"
)


class UsageLog:
    """One for each dump."""

    def __init__(self, session: "Session") -> None:
        from rankscope._native import capture

        self.sampling: Signal[int] = Signal()
        """With the turn, for those who add to a sample."""
        self.sampled: Signal[None] = Signal()
        self.tensor_bytes = self.device_blocks = self.step_turnover = self.backward_turnover = -1
        """Columns that other sources fill."""
        self.outside = Rising(_OUTSIDE_RISE_BYTES)
        """Of memory outside tensors."""
        self.holes = Rising(_OUTSIDE_RISE_BYTES)
        """Of what malloc holds free."""
        self._last_turn = 0
        """That of the last step that `count_step` was told of."""
        self._now = capture.now
        self._session, self._recorder = session, session.recorder
        self._descriptors_to_note = _FIRST_DESCRIPTORS_TO_NOTE
        self._ring = RecordRing(session.recorder, "usage", _COLUMNS, 512, kept=True)
        self._rows = 0
        self._free_heap = FreeHeap()
        self._own_shared = process_usage.shared_bytes_of(str(session.path))
        self._thinning, self._pace = Thinning(self._ring.capacity), Pace(_SHARE_OF_TIME)
        self._limits: tuple[int, ...] = ()
        self._limits_expire = 0.0
        self._lock = threading.Lock()

    @property
    def steps(self) -> int:
        return self._session.step_finished.turn

    def count_step(self, _: int) -> Pause:
        turn = self.steps
        if not self._last_turn:
            # Building the model is no growth.
            self.outside, self.holes = Rising(_OUTSIDE_RISE_BYTES), Rising(_OUTSIDE_RISE_BYTES)
            self._thinning, self._pace = Thinning(self._ring.capacity), Pace(_SHARE_OF_TIME)
        is_new = turn != self._last_turn  # or the job confirms a step of its optimizer's
        self._last_turn = turn
        if is_new and self._pace.is_due(turn):
            self._sample(turn, turn)
        return self._pace.pause(turn)

    def count_collectives(self, issued: int) -> None:
        if not self.steps and self._pace.is_due(issued):
            self._sample(min(BEFORE_STEPS + issued, -1), issued)

    def sample_if_empty(self) -> None:
        if not self._rows:
            self.count_collectives(1)

    def _sample(self, turn: int, count: int) -> None:
        if not self._lock.acquire(blocking=False):
            return
        try:
            self.sampling.emit(turn)
            self._write(turn)
            self._pace.taken(count)
            self.sampled.emit(None)
        finally:
            self._lock.release()

    def _write(self, turn: int) -> None:
        sizes, free_heap = process_usage.read_sizes(), self._free_heap.bytes()
        descriptors = process_usage.count_descriptors()
        in_use = max(sizes.private - free_heap, 0) if sizes.private >= 0 else -1
        if time.monotonic() >= self._limits_expire:
            self._limits = process_usage.read_limits(sizes)
            self._limits_expire = time.monotonic() + _LIMITS_HOLD_FOR_S
        row = (
            *(self._now(), turn, self._recorder.step, self.tensor_bytes),
            *(sizes.resident, in_use, sizes.shared, descriptors, sizes.threads),
            *(*self._limits, self._own_shared),
            *(sizes.private, free_heap, sizes.writable, sizes.mapped),
            *(self.device_blocks, self.step_turnover, self.backward_turnover),
        )
        slot = self._thinning.place(turn)
        if slot < self._rows:
            self._ring.replace(slot + 1, *row)
        else:
            self._rows = self._ring.push(*row)
        self.outside.see(in_use - max(self.tensor_bytes, 0))
        self.holes.see(free_heap)
        self._note_descriptors(descriptors)

    def _note_descriptors(self, count: int) -> None:
        """What they lead to, each time that there are half as many again."""
        if count >= self._descriptors_to_note:
            self._descriptors_to_note = count + count // 2
            alike, example = process_usage.commonest_descriptors()
            self._session.record(Descriptors(alike=alike, example=example))
