"""Feeds operators, collectives and optimizer steps to the tracker, and notes what does harm."""

import collections
import functools
import sys
import threading
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from rankscope._native import capture, values
from rankscope.core.capture.events import CollectiveCall
from rankscope.core.capture.source import PACKAGES, Source
from rankscope.core.model.collectives import POINT_TO_POINT, Op
from rankscope_sanitizer.nan.capture.backlog import Backlog
from rankscope_sanitizer.nan.capture.event_log import EventLog
from rankscope_sanitizer.nan.capture.scalers import Scalers
from rankscope_sanitizer.nan.capture.tracker import Origin, Place, Reading, Tracker
from rankscope_sanitizer.nan.records import Cause, Event, Value
from rankscope_sanitizer.tap import tensors
from rankscope_sanitizer.tap.compiled import has_compiled_kernels
from rankscope_sanitizer.tap.dry_runs import hide_dry_runs
from rankscope_sanitizer.tap.operators import OPERATORS, Role, open_tap

Told = Sequence[tuple[int, int, int]]

_OWN_MAKING = (Cause.MADE, Cause.FROM_MASK)
_STEPS_AFTER_THE_END = 2
_WITH_POLES = ("log", "log2", "log10", "log1p", "rsqrt")
"""An infinity from one of these is no overflow, and no scale cures it."""


class _Thread(threading.local):
    measured: Sequence[Reading] = ()
    """The inputs on a device of the operator that is running."""


class NanCheck:
    def __init__(self, source: Source, *, measure_all: bool = False) -> None:
        """With `measure_all`, tensors on the host take the way of those on a device."""
        open_tap()
        hide_dry_runs(source)
        self._session = session = source.session
        self._intern = functools.cache(session.intern)
        self._log = session.kept(EventLog)
        self._scalers = Scalers(source)
        self._tracker = Tracker(values.mark_storage, self._compiled_call)
        self._backlog = Backlog(session.gap)
        self._thread = _Thread()
        self._ordinals: collections.Counter[str] = collections.Counter()
        self._step = 0
        self._last_step: float = float("inf")
        source.subscribe(session.collective_begins, self._exchange)
        source.subscribe(session.step_finished, self._step_finished)
        source.on_stop(register_optimizer_step_post_hook(source.guard(self._stepped)).remove)
        source.on_stop(register_optimizer_step_pre_hook(source.guard(self._stepping)).remove)
        source.on_stop(values.stop_nan_check)
        values.start_nan_check(source.guard(self._ran), source.guard(self._measure), measure_all)

    def finish(self) -> None:
        values.stop_nan_check()
        self._step_finished(0)
        self._backlog.advance(at_exit=True)

    @property
    def _is_over(self) -> bool:
        return self._session.recorder.step > self._last_step

    def _step_finished(self, _: int) -> None:
        self._backlog.advance()
        if self._is_over:  # the weights are lost, and every operator would now be reported
            values.stop_nan_check()
        if has_compiled_kernels():
            self._session.gap(
                "the nan check does not see inside the kernels that torch.compile generated",
                "To have their operators named, run once with TORCH_COMPILE_DISABLE=1.",
            )

    def _compiled_call(self) -> int:
        return values.last_compiled_call() if has_compiled_kernels() else 0

    def _place(self, name: str) -> Place:
        recorder = self._session.recorder
        start = capture.now(), recorder.step
        node = torch._C._current_autograd_node()
        if node is None:
            return Place(*start, self._intern(name), values.current_module(), recorder.stack())
        forward, module = values.forward_call(node._sequence_nr())
        return Place(
            *start, self._intern(name), module, recorder.stack(), self._intern(node.name()), forward
        )

    def _read(self, told: Told) -> list[Reading]:
        return [self._backlog.read(*tensor) for tensor in told]

    def _read_tensors(self, checked: Iterable[Any]) -> list[Reading]:
        addresses = [tensors.address_of(tensors.local_part(tensor)) for tensor in checked]
        return self._read(list(filter(None, map(values.told_tensor, addresses))))

    def _measure(self, inputs: Told) -> None:
        self._thread.measured = self._read(inputs)

    def _ran(
        self, number: int, outermost: int, inputs: Told, outputs: Told, constant: bool
    ) -> None:
        read = [*self._thread.measured, *self._read(inputs)]
        self._thread.measured = ()
        role, name = OPERATORS[number].role, OPERATORS[outermost].name
        place = self._place(name)
        if role is Role.SEED and _is_called_by_backward():
            action = functools.partial(self._reached, Event.LOSS, read, place)
        elif role is Role.READ_BY_HOST and name in ("item", "resolve_neg"):
            action = functools.partial(self._reached, Event.READ, read, place)
        else:
            action = functools.partial(self._computed, place, read, self._read(outputs), constant)
        self._backlog.then(action)

    def _computed(
        self, place: Place, inputs: list[Reading], outputs: list[Reading], constant: bool
    ) -> None:
        origin = self._tracker.operator(place, inputs, outputs, constant)
        # Derivatives make and mask NaN all the time. Only those that get out are worth a word.
        if origin and origin.cause in _OWN_MAKING and not place.node:
            is_gradient = origin.place.node and not self._scalers.in_use
            if is_gradient or (origin.value == Value.NAN and not origin.place.node):
                self._log.reached(origin, Event.AROSE, origin.value, place)

    def _reached(self, event: Event, readings: list[Reading], place: Place) -> None:
        origin = self._tracker.origin_among(readings, place)
        if origin is None or self._is_scalers_business(origin):
            return
        value = readings[0].value
        # Sentinels, infinite bounds and the norm of a gradient that is then skipped are all read.
        is_result = origin.cause <= Cause.COMPILED and not origin.place.node
        is_number = place.operator == self._intern("item") and origin.cause is Cause.MADE
        if event is Event.READ and self._marks_empty_entries(origin, place):
            return
        if event is Event.LOSS or (is_result and (value == Value.NAN or is_number)):
            self._log.reached(origin, event, value, place)

    def _marks_empty_entries(self, origin: Origin, read: Place) -> bool:
        """A table of ratios has 0/0 for an absent class, and is made for the likes of `nanmean`."""
        is_ratio = origin.place.operator == self._intern("div") and not origin.place.module
        return is_ratio and read.operator != self._intern("item")

    def _is_scalers_business(self, origin: Origin) -> bool:
        is_pole = origin.place.operator in map(self._intern, _WITH_POLES)
        from_overflow = (origin.value == Value.INFINITE and not is_pole) or origin.place.node
        unclear = origin.cause in (Cause.RECEIVED, Cause.COMPILED)
        return (
            bool(from_overflow or unclear) and self._scalers.in_use and not self._scalers.are_stuck
        )

    def _stepping(self, *_: object) -> None:
        self._step = self._session.recorder.step  # by the end of it, the step has been counted

    def _stepped(self, optimizer: Any, *_: object) -> None:
        if self._is_over:
            return
        place = self._place(f"{type(optimizer).__name__}.step")._replace(step=self._step)
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        # A compiled optimizer is not seen to carry a value from a gradient to its weight.
        gradients = [
            weight.grad for weight in weights if weight.grad is not None and has_compiled_kernels()
        ]
        readings = self._read_tensors(weights), self._read_tensors(gradients)
        self._backlog.then(functools.partial(self._check_weights, *readings, place))

    def _check_weights(self, weights: list[Reading], gradients: list[Reading], at: Place) -> None:
        spoiled = []
        for weight in weights:
            origin = self._tracker.origin_among([weight], at)
            if origin and not origin.is_mask:
                spoiled.append(weight)
        if spoiled and (origin := self._tracker.origin_among([*spoiled, *gradients], at)):
            value = max(weight.value for weight in spoiled)
            self._log.reached(origin, Event.WEIGHTS, value, at)
            if value == Value.NAN:
                self._last_step = min(self._last_step, at.step + _STEPS_AFTER_THE_END)

    def _exchange(self, call: CollectiveCall) -> None:
        if self._is_over:
            return
        lane = tensors.lane_of(call)
        if call.op in POINT_TO_POINT:
            ends = tensors.own_rank(call), call.peer
            lane += str(ends if call.op is Op.SEND else ends[::-1])
        self._ordinals[lane] += 1
        exchange = self._intern(lane), self._ordinals[lane]
        sent, received = tensors.sent_and_received(call)
        # A receive buffer holds anything at all, so it is not looked at.
        targets = [values.storage_key(tensors.address_of(tensor)) for tensor in received]
        readings, place = self._read_tensors(sent), self._place(call.op.label)
        self._backlog.then(functools.partial(self._exchanged, readings, targets, place, exchange))

    def _exchanged(
        self, sent: list[Reading], targets: list[int], place: Place, exchange: tuple[int, int]
    ) -> None:
        origin = self._tracker.origin_among(sent, place)
        if origin:
            self._log.sent(origin, max(reading.value for reading in sent), place, exchange)
        if not origin or origin.is_mask:
            arrival = place._replace(node=0, forward=0, module=0)
            origin = Origin(arrival, Cause.RECEIVED, Value.UNMEASURED, exchange=exchange)
        for storage in filter(None, targets):
            self._tracker.receive(storage, origin, place.step)


def _is_called_by_backward() -> bool:
    frame: Any = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in PACKAGES:
        frame = frame.f_back
    return bool(frame and frame.f_code.co_name == "_make_grads")
