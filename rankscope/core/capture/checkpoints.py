"""Records checkpoints: the training thread serialises state, or gathers it and then writes."""

import sys
import threading
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rankscope.core.capture.import_hook import when_imported
from rankscope.core.capture.rings import RecordRing
from rankscope.core.capture.source import Source
from rankscope.core.capture.step_signal import Pause
from rankscope.core.capture.wrappers import wrap
from rankscope.core.cgroups import read_kernel_file
from rankscope.core.model.phase import Phase

if TYPE_CHECKING:
    from rankscope.core.capture.session import Session

_DISTRIBUTED_SAVER = "torch.distributed.checkpoint.state_dict_saver"
_LEAST_WRITTEN_BYTES = 16 << 10  # more than a step's log lines
_LONGEST_BREAK_S = 1.0  # a sharded checkpoint serialises each tensor by itself


@dataclass
class _Checkpoint:
    start: int
    stack: int
    step: int
    written_before: int
    last_active: float
    gathered: int = 0
    record: int = 0
    """0 while the state has only been gathered, as it also is to average or to copy it."""


class Checkpoints(Source):
    name = "checkpoints"
    description = "stretches that serialise and write state"

    def start(self) -> None:
        import torch

        from rankscope._native import capture

        self._now = capture.now
        self._ring = self.session.kept(_ring)
        self._training_thread = threading.get_ident()
        self._latest: _Checkpoint | None = None
        self.subscribe(self.session.step_finished, self._step_finished)
        # Only private helpers are wrapped: `torch.save` itself may be bound elsewhere already.
        ended = self.guard(self._save_ended)
        wrap(self, torch.serialization, "_save", self.guard(self._save_begins), ended)
        wrap(self, torch.serialization, "_legacy_save", self.guard(self._pickling_begins), ended)
        wrap(self, torch.nn.Module, "_save_to_state_dict", self.guard(self._state_gathered))
        self.on_stop(when_imported(_DISTRIBUTED_SAVER, self.guard(self._wrap_distributed_saver)))

    def finish(self) -> None:
        self._step_finished(0)

    def _wrap_distributed_saver(self) -> None:
        """Both `save` and `async_save` begin with this, on the caller's thread."""
        begins, ended = self.guard(self._save_begins), self.guard(self._save_ended)
        wrap(self, sys.modules[_DISTRIBUTED_SAVER], "_stateful_to_state_dict", begins, ended)

    def _state_gathered(self, *_: object, **__: object) -> None:
        if threading.get_ident() == self._training_thread:
            self._latest = self._latest or self._new_checkpoint()
            self._latest.gathered = self._now()

    def _save_begins(self, saved: Any = None, *_: object, **__: object) -> _Checkpoint | None:
        if threading.get_ident() != self._training_thread:
            return None
        checkpoint = self._latest
        if checkpoint is None and isinstance(saved, sys.modules["torch"].Tensor):
            return None  # one tensor, as for a cache of samples
        if checkpoint is None or time.monotonic() - checkpoint.last_active > _LONGEST_BREAK_S:
            checkpoint = self._latest = self._new_checkpoint()
        self._write(checkpoint, end=0)
        return checkpoint

    def _pickling_begins(self, *_: object, **__: object) -> _Checkpoint | None:
        """`pickle` saves each tensor this way, also one that is only sent to another rank."""
        return self._save_begins() if self._latest else None

    def _save_ended(self, checkpoint: _Checkpoint | None) -> None:
        if checkpoint:
            checkpoint.last_active = time.monotonic()
            self._write(checkpoint, self._now())

    def _step_finished(self, _: int) -> Pause:
        """Other writers, such as safetensors and numpy, show only in the bytes that they wrote."""
        checkpoint, self._latest = self._latest, None
        self._training_thread = threading.get_ident()
        if checkpoint and not checkpoint.record and _has_written_since(checkpoint):
            self._write(checkpoint, checkpoint.gathered)  # the step's length tells the rest
        return Pause()

    def _new_checkpoint(self) -> _Checkpoint:
        self.session.step_finished.wake()
        recorder = self.recorder
        return _Checkpoint(
            self._now(), recorder.stack(), recorder.step, _bytes_written(), time.monotonic()
        )

    def _write(self, checkpoint: _Checkpoint, end: int) -> None:
        values = (checkpoint.start, end, checkpoint.stack, checkpoint.step, Phase.CHECKPOINT)
        if checkpoint.record:
            self._ring.replace(checkpoint.record, *values)
        else:
            checkpoint.record = self._ring.push(*values)


def _ring(session: "Session") -> RecordRing:
    columns = "start:tick,end:tick,stack:stack,step:i4,kind:u4"
    return RecordRing(session.recorder, "phases/checkpoint", columns, 1 << 10)


def _has_written_since(checkpoint: _Checkpoint) -> bool:
    return _bytes_written() - checkpoint.written_before >= _LEAST_WRITTEN_BYTES


def _bytes_written() -> int:
    """By this thread. 0 where the kernel does not count them."""
    counters = read_kernel_file("/proc/thread-self/io").split()
    return int(counters[3]) if counters[2:3] == [b"wchar:"] else 0
