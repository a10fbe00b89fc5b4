"""Counts one step for each update of the model, until the job counts its own."""

import sys
import weakref
from collections.abc import Callable
from typing import Any

from rankscope.core.capture.events import Signal
from rankscope.core.capture.import_hook import when_imported
from rankscope.core.capture.source import Source
from rankscope.core.capture.trainers import TrainerCounter
from rankscope.core.capture.updates import Updates
from rankscope.core.capture.wrappers import never_compile, wrap

_STATE_DICTS = "torch.distributed.checkpoint.state_dict"


class OptimizerCalls:
    """Get it with `session.kept(OptimizerCalls)`."""

    def __init__(self, session: object) -> None:
        self.finished: Signal[Any] = Signal()
        """With the optimizer, after each outermost `step()` and before the step is counted."""
        self.is_dry_run = False
        """Distributed checkpointing makes an optimizer's state with a step that changes nothing."""


class OptimizerSteps(Source):
    name = "steps"
    description = "steps, counted from the optimizer"

    def start(self) -> None:
        import torch
        from torch.optim.optimizer import register_optimizer_step_post_hook

        from rankscope._native import capture

        self._steps_on_stack = capture.count_optimizer_steps
        self._graph_position = torch._C._autograd._get_sequence_nr
        self._backward_pass = torch._C._current_graph_task_id
        self._engine = torch.autograd.Variable._execution_engine
        self._calls = self.session.kept(OptimizerCalls)
        self._updates = Updates()
        self._trained: weakref.ref[Any] | None = None
        self._counter = TrainerCounter()
        self._after_backward = self.guard(self._finish_step)
        hook = _traceable(self.guard(self._after_step), self.session.gap)
        never_compile(self, hook)
        self.on_stop(register_optimizer_step_post_hook(hook).remove)
        self.on_stop(when_imported(_STATE_DICTS, self.guard(self._watch_dry_runs)))

    def _watch_dry_runs(self) -> None:
        def begins(*_: object, **__: object) -> None:
            self._calls.is_dry_run = True

        def ends(_: object) -> None:
            self._calls.is_dry_run = False

        wrap(self, sys.modules[_STATE_DICTS], "_init_optim_state", begins, ends)

    def _after_step(self, optimizer: Any, *_: object) -> None:
        # ZeRO and subclasses step twice. The stack tells, where an exception would upset a counter.
        if self._steps_on_stack() > 1 or self._calls.is_dry_run:
            return
        self._calls.finished.emit(optimizer)
        if self.session.counts_own_steps:
            return
        for _update in range(self._updates.after_call(optimizer, self._graph_position())):
            if self._trained is None or self._trained() is not optimizer:
                self._trained = weakref.ref(optimizer)
                self._counter.follow_calling_trainer(self.recorder.step)
            if self._backward_pass() < 0:
                self._finish_step()
            else:
                self._engine.queue_callback(self._after_backward)

    def _finish_step(self) -> None:
        finished = self._counter.after_update(self.recorder.step)
        if finished > self.recorder.step:
            self.session.finish_step(finished)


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
