"""The step count of a framework's trainer, which survives a resumption from a checkpoint."""

import operator
import sys
import weakref
from typing import Any

_COUNTER_OF = {
    "deepspeed.runtime.engine": "global_steps",
    "lightning.pytorch.trainer.trainer": "global_step",
    "pytorch_lightning.trainer.trainer": "global_step",
    "transformers.trainer": "state.global_step",
}


class TrainerCounter:
    """Numbers updates as the trainer does, if there is one. It keeps no trainer alive."""

    def __init__(self) -> None:
        self._trainer: weakref.ref[Any] | None = None
        self._attribute = ""
        self._offset = 0
        self._first_count = 0

    def follow_calling_trainer(self, finished: int) -> None:
        """The outermost one on this thread's stack. Without one, the last is still followed."""
        frame = _outermost_trainer_frame()
        trainer = frame and frame.f_locals["self"]
        if trainer is None or (self._trainer and self._trainer() is trainer):
            return
        self._trainer = weakref.ref(trainer)
        self._attribute = _COUNTER_OF[frame.f_globals["__name__"]]
        self._first_count = self._count() or 0
        # A second trainer counts on from the first: analyzers take steps to be in order.
        self._offset = max(finished - self._first_count, 0)

    def after_update(self, finished: int) -> int:
        """The number of finished steps. The trainer counts an update after the optimizer's call."""
        count = self._count() if self._trainer else None
        if count is None:
            return finished + 1
        trainers_number = self._offset + count + 1
        # A counter that has never moved may never do so, as with raw optimizers under Lightning.
        if count <= self._first_count:
            return max(trainers_number, finished + 1)
        return trainers_number

    def _count(self) -> int | None:
        try:
            trainer = self._trainer() if self._trainer else None
            return operator.index(operator.attrgetter(self._attribute)(trainer))
        except (AttributeError, TypeError):  # it is gone, or a release has moved its counter
            return None


def _outermost_trainer_frame() -> Any:
    frame: Any = sys._getframe()
    outermost = None
    while frame:
        # Reading a frame's locals keeps them alive, and the inner frames hold the batch.
        if frame.f_globals.get("__name__") in _COUNTER_OF and "self" in frame.f_code.co_varnames:
            outermost = frame
        frame = frame.f_back
    return outermost
