"""Decides when each model is checked: just before its optimizer steps.

By then whatever the last step left to do, such as gathering shards, is done, and the gradients are
those that will be applied.
"""

import collections
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import lr_scheduler
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from rankscope._native import values
from rankscope.core.capture.events import CollectiveCall
from rankscope.core.capture.source import Source
from rankscope.core.model.collectives import POINT_TO_POINT, Op
from rankscope_sanitizer.drift.capture.catalog import Catalog
from rankscope_sanitizer.drift.capture.reductions import Reductions
from rankscope_sanitizer.drift.capture.series import Series
from rankscope_sanitizer.drift.capture.writers import (
    OPTIMIZER_LOAD,
    OPTIMIZER_STEP,
    SCHEDULER,
    Site,
)
from rankscope_sanitizer.drift.records import UnreducedBackward
from rankscope_sanitizer.tap import models, tensors
from rankscope_sanitizer.tap.compiled import has_compiled_kernels
from rankscope_sanitizer.tap.operators import open_tap
from rankscope_sanitizer.tap.training_loop import watch_backward

_MOST_NOTES = 8


class DriftCheck:
    def __init__(self, source: Source) -> None:
        open_tap()
        self._source = source
        self._session = source.session
        self._catalog = Catalog(source.session)
        self._arrivals = tensors.Arrivals()
        self._positions: collections.Counter[str] = collections.Counter()
        self._own_sites: collections.Counter[Site] = collections.Counter()
        self._reductions = Reductions()
        self._unreduced_backward = 0
        self._noted_backwards: set[int] = set()
        self._is_paused = False
        self._has_optimizer: bool | None = None
        self._backward_nodes = values.backward_nodes_run()
        source.subscribe(self._session.collective_begins, self._collective)
        source.on_stop(register_optimizer_step_pre_hook(source.guard(self._before_step)).remove)
        source.on_stop(register_optimizer_step_post_hook(source.guard(self._resume)).remove)
        for scheduler in (lr_scheduler.LRScheduler, lr_scheduler.ReduceLROnPlateau):
            self._watch_method(scheduler, "step", SCHEDULER)
        self._watch_method(torch.optim.Optimizer, "load_state_dict", OPTIMIZER_LOAD)
        watch_backward(source, self._backward_begins)
        source.on_stop(values.stop_write_sites)
        values.start_write_sites()

    def finish(self) -> None:
        values.stop_write_sites()
        tensors.unseen(lambda: self._arrivals.advance(at_exit=True))

    def _collective(self, call: CollectiveCall) -> None:
        self._resume()  # in case a step has raised
        if call.op in POINT_TO_POINT or len(call.members) < 2:
            return
        if call.op is Op.ALL_REDUCE:
            self._reductions.add(call)
            if torch._C._current_graph_task_id() >= 0:
                self._unreduced_backward = 0
            if not self._has_optimizer and self._backward_nodes != values.backward_nodes_run():
                self._backward_nodes = values.backward_nodes_run()
                tensors.unseen(self._check_without_optimizer)
        self._positions[tensors.lane_of(call)] += 1

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        self._has_optimizer = True
        if not self._positions:  # a rank that talks to nobody has no replica
            return
        due = self._catalog.due_at(optimizer)
        tensors.unseen(lambda: self._check(due))
        self._reductions.close()
        if any(series.is_in_ddp for series in due):
            self._note_unreduced_backward()
        # Nearly half of a step's operators run in here, and one line stands for them all.
        if due and _runs_only_torch_code(optimizer, [*args[1:], *kwargs.values()]):
            self._own_sites[self._session.recorder.stack(), OPTIMIZER_STEP] += 1
            self._is_paused = True
            values.stop_write_sites()

    def _backward_begins(self, _: object) -> None:
        self._unreduced_backward = self._session.recorder.stack()

    def _note_unreduced_backward(self) -> None:
        stack, noted = self._unreduced_backward, self._noted_backwards
        if stack and stack not in noted and len(noted) < _MOST_NOTES:
            noted.add(stack)
            self._session.record(UnreducedBackward(stack=stack))

    def _resume(self, *_: object) -> None:
        if self._is_paused:
            self._is_paused = False
            values.start_write_sites()

    def _check_without_optimizer(self) -> None:
        """A job that updates by hand is checked at the first all_reduce of each backward pass."""
        if self._has_optimizer is None:
            self._has_optimizer = models.has_optimizer()
        if self._has_optimizer:
            return
        self._check(self._catalog.without_optimizer())

    def _check(self, due: list[Series]) -> None:
        if not due:
            return
        for series in due:
            series.give_slots(self._reductions.lowest_rank)
        calls = {**values.take_write_sites(), **self._own_sites}
        self._own_sites.clear()
        for series in self._catalog.alive():
            series.writers.count(calls, series.targets)
        for series in due:
            series.check(self._positions, self._arrivals)
        if has_compiled_kernels():
            self._session.gap(
                "the drift check sees what compiled kernels do to a parameter, but not their lines"
            )

    def _watch_method(self, owner: Any, name: str, number: int) -> None:
        """No operator shows who changed a learning rate, or replaced an optimizer's state."""
        original: Callable[..., Any] = vars(owner)[name]
        recorder = self._session.recorder
        count = self._source.guard(lambda: self._own_sites.update([(recorder.stack(), number)]))

        @functools.wraps(original)
        def method(*args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling():
                count()
            return original(*args, **kwargs)

        self._source.patch(owner, name, method)


def _runs_only_torch_code(optimizer: Any, closures: list[Any]) -> bool:
    hooks = (vars(optimizer).get(f"_optimizer_step_{when}_hooks") for when in ("pre", "post"))
    return type(optimizer).__module__.startswith("torch.optim.") and not any([*closures, *hooks])
