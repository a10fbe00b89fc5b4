"""Counts the outermost steps of the first optimizer, until the job counts its own."""

import sys
import weakref
from collections.abc import Callable
from typing import Any

from rankscope.core.capture.import_hook import when_imported
from rankscope.core.capture.source import Source
from rankscope.core.capture.trainers import calling_trainers_count

_STEPS_TO_TAKE_OVER = 100


class OptimizerSteps(Source):
    name = "steps"
    description = "steps, counted from the optimizer"

    def start(self) -> None:
        from torch.optim.optimizer import register_optimizer_step_post_hook

        self._counted: weakref.ref[Any] | None = None
        self._steps_of_others = 0
        hook = _traceable(self.guard(self._after_step), self.session.gap)
        self.on_stop(when_imported("torch._dynamo", self.guard(lambda: _never_compile(hook))))
        self.on_stop(register_optimizer_step_post_hook(hook).remove)

    def _after_step(self, optimizer: Any, *_: object) -> None:
        if self.session.counts_own_steps or _inside_another_step():
            return
        counted = self._counted and self._counted()
        if counted is not None and counted is not optimizer:
            # The first optimizer may have served only a warm-up, and still be alive.
            self._steps_of_others += 1
            if self._steps_of_others < _STEPS_TO_TAKE_OVER:
                return
        if counted is not optimizer:
            self._counted, self._trainers_count = weakref.ref(optimizer), calling_trainers_count()
        self._steps_of_others = 0
        # Never backwards, as a second trainer would go: analyzers take steps to be in order.
        self.session.finish_step(max(self.recorder.step, self._trainers_count()) + 1)


def _never_compile(function: Any) -> None:
    """As a frame of its own, that is. Dynamo may still trace it as a part of another."""
    sys.modules["torch._dynamo.eval_frame"].skip_code(function.__code__)


def _traceable(hook: Callable[..., object], gap: Callable[[str, str], None]) -> object:
    """Dynamo cannot trace the hook, and falls back to running the frame that calls it.

    That is free where the frame is only the end of torch's own wrapper, as it is after the graph
    break in every built-in optimizer. Anywhere else it would cost the user a graph.
    """

    from torch.compiler import is_dynamo_compiling

    def falling_back_is_free() -> bool:
        try:
            tracer = sys.modules[
                "torch._dynamo.symbolic_convert"
            ].InstructionTranslator.current_tx()
            if "resume_in_wrapper" in tracer.f_code.co_name and not tracer.one_graph:
                return True
        except (KeyError, AttributeError):
            pass
        gap("steps inside one compiled graph are not counted", "Call recording.step() after each.")
        return False

    falling_back_is_free._dynamo_marked_constant = True  # type: ignore[attr-defined]

    def traced(*args: object) -> None:
        if not is_dynamo_compiling() or falling_back_is_free():
            hook(*args)

    return traced


def _inside_another_step() -> bool:
    """ZeRO and subclasses step twice. The stack tells, where an exception would upset a counter."""
    frame: Any = sys._getframe()
    steps = 0
    while frame:
        code = frame.f_code
        steps += code.co_name == "wrapper" and "profile_name" in code.co_varnames
        frame = frame.f_back
    return steps > 1
