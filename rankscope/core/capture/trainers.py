"""The step count of a framework's trainer, which survives a resumption from a checkpoint."""

import operator
import sys
import weakref
from collections.abc import Callable
from typing import Any

_COUNTER_OF = {
    "lightning.pytorch.trainer.trainer": "global_step",
    "pytorch_lightning.trainer.trainer": "global_step",
    "transformers.trainer": "state.global_step",
}


def calling_trainers_count() -> Callable[[], int]:
    """Reads the finished steps of the trainer that is on this thread's stack, or 0 if none is."""
    frame: Any = sys._getframe()
    outermost = None
    while frame:
        # Reading a frame's locals keeps them alive, and the inner frames hold the batch.
        if frame.f_globals.get("__name__") in _COUNTER_OF and "self" in frame.f_code.co_varnames:
            outermost = frame
        frame = frame.f_back
    if outermost is None:
        return lambda: 0
    trainer = weakref.ref(outermost.f_locals["self"])
    counter = operator.attrgetter(_COUNTER_OF[outermost.f_globals["__name__"]])

    def count() -> int:
        try:
            return operator.index(counter(trainer()))
        except (AttributeError, TypeError):  # it is gone, or a release has moved its counter
            return 0

    return count
