"""Counts the outermost steps of the first optimizer, until the job counts its own."""

import sys
import weakref
from typing import Any

from rankscope.core.capture.source import Source

_STEPS_TO_TAKE_OVER = 100


class OptimizerSteps(Source):
    name = "steps"
    description = "steps, counted from the optimizer"

    def start(self) -> None:
        from torch.optim.optimizer import register_optimizer_step_post_hook

        self._counted: weakref.ref[Any] | None = None
        self._steps_of_others = 0
        self.on_stop(register_optimizer_step_post_hook(self.guard(self._after_step)).remove)

    def _after_step(self, optimizer: Any, *_: object) -> None:
        if self.session.counts_own_steps or _inside_another_step():
            return
        counted = self._counted and self._counted()
        if counted is not None and counted is not optimizer:
            # The first optimizer may have served only a warm-up, and still be alive.
            self._steps_of_others += 1
            if self._steps_of_others < _STEPS_TO_TAKE_OVER:
                return
        self._counted, self._steps_of_others = weakref.ref(optimizer), 0
        self.session.finish_step()


def _inside_another_step() -> bool:
    """ZeRO and subclasses step twice. The stack tells, where an exception would upset a counter."""
    frame: Any = sys._getframe()
    steps = 0
    while frame:
        code = frame.f_code
        steps += code.co_name == "wrapper" and "profile_name" in code.co_varnames
        frame = frame.f_back
    return steps > 1
