"""Decides when each model is checked: just before its optimizer steps.

By then whatever the last step left to do, such as gathering shards, is done, and the gradients are
those that will be applied.
"""

import collections
import functools
import weakref
from collections.abc import Callable, Iterable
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
from rankscope.core.collectives import POINT_TO_POINT, Op
from rankscope.sanitizer.drift import models
from rankscope.sanitizer.drift.checksums import Arrivals
from rankscope.sanitizer.drift.records import Kind
from rankscope.sanitizer.drift.series import Series
from rankscope.sanitizer.drift.writers import OPTIMIZER_LOAD, OPTIMIZER_STEP, SCHEDULER, Site
from rankscope.sanitizer.tap import tensors
from rankscope.sanitizer.tap.compiled import has_compiled_kernels
from rankscope.sanitizer.tap.extent import Extent
from rankscope.sanitizer.tap.operators import open_tap

_MOST_HEAP_WALKS = 16
_MOST_REDUCTIONS = 8192


class DriftCheck:
    def __init__(self, source: Source) -> None:
        open_tap()
        self._source = source
        self._session = source.session
        self._series: list[Series] = []
        self._of_optimizer: weakref.WeakKeyDictionary[Any, tuple[int, list[Series]]]
        self._of_optimizer = weakref.WeakKeyDictionary()
        self._of_parameter: dict[int, weakref.ref[Any]] = {}
        self._heap_walks = 0
        self._arrivals = Arrivals()
        self._positions: collections.Counter[str] = collections.Counter()
        self._own_sites: collections.Counter[Site] = collections.Counter()
        self._reduced: dict[int, list[tuple[Extent, int, int, Any]]] | None = {}
        self._is_paused = False
        self._has_optimizer: bool | None = None
        self._backward_nodes = values.backward_nodes_run()
        source.subscribe(self._session.collective_begins, self._collective)
        source.on_stop(register_optimizer_step_pre_hook(source.guard(self._before_step)).remove)
        source.on_stop(register_optimizer_step_post_hook(source.guard(self._resume)).remove)
        for scheduler in (lr_scheduler.LRScheduler, lr_scheduler.ReduceLROnPlateau):
            self._watch_method(scheduler, "step", SCHEDULER)
        self._watch_method(torch.optim.Optimizer, "load_state_dict", OPTIMIZER_LOAD)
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
            self._note_reduction(call)
            if not self._has_optimizer and self._backward_nodes != values.backward_nodes_run():
                self._backward_nodes = values.backward_nodes_run()
                tensors.unseen(self._check_without_optimizer)
        self._positions[tensors.lane_of(call)] += 1

    def _note_reduction(self, call: CollectiveCall) -> None:
        """A gradient that is all-reduced as it lies declares its parameter to be replicated."""
        if self._reduced is not None and len(self._reduced) < _MOST_REDUCTIONS:
            for tensor in call.inputs:
                if extent := tensors.extent_of(tensor):
                    entry = (
                        extent,
                        len(call.members),
                        min(call.members),
                        tensors.pin_identity(tensor),
                    )
                    reductions = self._reduced.setdefault(extent.storage, [])
                    reductions += [] if any(one[:3] == entry[:3] for one in reductions) else [entry]

    def _reduced_over(self, gradient: Any) -> int | None:
        extent = tensors.extent_of(gradient)
        found = (self._reduced or {}).get(extent.storage, ()) if extent else ()
        groups = [(size, low) for whole, size, low, _ in found if extent and whole.covers(extent)]
        return max(groups)[1] if groups else None

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        self._has_optimizer = True
        if not self._positions:  # a rank that talks to nobody has no replica
            return
        due = self._due_at(optimizer)
        tensors.unseen(lambda: self._check(due))
        self._reduced = None
        # Nearly half of a step's operators run in here, and one line stands for them all.
        if due and _runs_only_torch_code(optimizer, [*args[1:], *kwargs.values()]):
            self._own_sites[self._session.recorder.stack(), OPTIMIZER_STEP] += 1
            self._is_paused = True
            values.stop_write_sites()

    def _resume(self, *_: object) -> None:
        if self._is_paused:
            self._is_paused = False
            values.start_write_sites()

    def _due_at(self, optimizer: Any) -> list[Series]:
        count = sum(len(group["params"]) for group in optimizer.param_groups)
        known = self._of_optimizer.get(optimizer)
        if not known or known[0] != count:
            known = self._of_optimizer[optimizer] = count, self._series_of(optimizer)
        return [series for series in known[1] if series.is_due_at(optimizer)]

    def _series_of(self, optimizer: Any) -> list[Series]:
        held = [
            (index, at, id(parameter))
            for index, group in enumerate(optimizer.param_groups)
            for at, parameter in enumerate(group["params"])
        ]
        if any(self._root_of(key) is None for *_, key in held):
            if self._heap_walks >= _MOST_HEAP_WALKS:
                self._session.gap("the drift check leaves out the parameters of later optimizers")
                return []
            self._walk_heap()
        found = self._series_around(self._root_of(key) for *_, key in held)
        if loose := [(index, at) for index, at, key in held if self._root_of(key) is None]:
            series = Series(self._session, type(optimizer).__name__)
            for index, at in loose:
                fetch = functools.partial(_parameter_at, weakref.ref(optimizer), index, at)
                series.add(f"param_groups[{index}][{at}]", Kind.PARAMETER, fetch, None)
            self._series.append(series)
            found.append(series)
        return found

    def _walk_heap(self) -> None:
        self._heap_walks += 1
        roots = models.roots_by_parameter()
        self._of_parameter = {key: weakref.ref(root) for key, root in roots.items()}

    def _root_of(self, key: int) -> Any:
        reference = self._of_parameter.get(key)
        return reference and reference()

    def _series_around(self, roots: Iterable[Any]) -> list[Series]:
        found = []
        for root in {id(root): root for root in roots if root is not None}.values():
            series = next((one for one in self._series if one.is_of(root)), None)
            if series is None:
                self._series.append(series := Series(self._session, models.name_of(root), root))
            else:
                series.look_for_members()
            found.append(series)
        return found

    def _check_without_optimizer(self) -> None:
        """A job that updates by hand is checked at the first all_reduce of each backward pass."""
        if self._has_optimizer is None:
            self._has_optimizer = models.has_optimizer()
        if self._has_optimizer:
            return
        if not self._series and self._heap_walks < _MOST_HEAP_WALKS:
            self._walk_heap()
            roots = {
                id(root): root
                for key in self._of_parameter
                if (root := self._root_of(key)) is not None
            }
            self._series_around(filter(models.has_gradients, roots.values()))
        self._check(list(self._series))

    def _check(self, due: list[Series]) -> None:
        if not due:
            return
        for series in due:
            series.give_slots(self._reduced_over)
        calls = {**values.take_write_sites(), **self._own_sites}
        self._own_sites.clear()
        self._series = [series for series in self._series if not series.is_gone]
        for series in self._series:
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


def _parameter_at(optimizer: "weakref.ref[Any]", group: int, position: int) -> Any:
    try:
        return getattr(optimizer(), "param_groups", ())[group]["params"][position]
    except IndexError:
        return None
