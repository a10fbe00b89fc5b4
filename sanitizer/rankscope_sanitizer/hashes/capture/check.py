"""Turns the native hashing on in detailed steps, and adds the landmarks of the training loop."""

import collections
import functools
import weakref
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

from rankscope._native import capture, values
from rankscope.core.capture.events import CollectiveCall
from rankscope.core.capture.source import Source
from rankscope.core.capture.steps import OptimizerCalls
from rankscope.core.model.collectives import POINT_TO_POINT, Op
from rankscope_sanitizer.hashes.capture.on_device import DeviceHashes
from rankscope_sanitizer.hashes.records import SiteKind
from rankscope_sanitizer.tap import tensors, training_loop
from rankscope_sanitizer.tap.compiled import has_compiled_kernels
from rankscope_sanitizer.tap.dry_runs import hide_dry_runs
from rankscope_sanitizer.tap.generators import generator_hashes
from rankscope_sanitizer.tap.layout import learn_scalar_layout
from rankscope_sanitizer.tap.operators import open_tap
from rankscope_sanitizer.tap.tensors import plain_part, unseen, unseen_hook
from rankscope_sanitizer.tap.trained_tensors import TrainedTensors


class HashCheck:
    def __init__(self, source: Source) -> None:
        open_tap()
        hide_dry_runs(source)
        learn_scalar_layout()
        self._session = session = source.session
        self._intern = functools.cache(session.intern)
        self._trained = session.kept(TrainedTensors)
        self._on_device = DeviceHashes()
        self._calls_in: collections.Counter[object] = collections.Counter()
        self._stepped: weakref.WeakSet[Any] = weakref.WeakSet()
        self._step: int | None = None
        values.start_hash_log(
            unseen_hook(source, self._on_device.measure), unseen_hook(source, generator_hashes)
        )
        training_loop.watch_backward(source, self._backward_begins, self._backward_ends)
        training_loop.watch_optimizers(source, self._optimizer_begins)
        source.subscribe(session.kept(OptimizerCalls).finished, self._stepped.add)
        source.subscribe(session.step_finished, unseen_hook(source, self._step_ends))
        source.subscribe(session.collective_begins, self._collective_begins)
        source.on_stop(values.end_hashed_step)
        if session.settings.detail == "off":
            session.gap("no operator is hashed, since no step is detailed", "Use --detail always.")
        self._begin_step(session.recorder.step)

    def finish(self) -> None:
        values.end_hashed_step()
        self._step = None
        unseen(lambda: self._on_device.advance(at_exit=True))

    def _begin_step(self, step: int) -> None:
        self._step = step if capture.detailed() else None
        if self._step is not None:
            values.begin_hashed_step(step)

    def _step_ends(self, finished: int) -> None:
        if finished == self._step:
            return  # the job confirms a step that its optimizer has counted
        if self._step is not None:
            for optimizer in self._stepped:
                self._trained.meet_optimizer(optimizer)
            self._mark_state(SiteKind.STATE_AFTER, list(self._stepped))
            if has_compiled_kernels():
                self._mark(SiteKind.COMPILED, "")
                self._session.gap(
                    "the operators inside compiled kernels are not hashed",
                    "TORCH_COMPILE_DISABLE=1 turns compilation off for one run.",
                )
            values.end_hashed_step()
        self._stepped.clear()
        self._on_device.advance()
        self._begin_step(finished)

    def _backward_begins(self, outputs: Sequence[Any]) -> None:
        self._mark(SiteKind.LOSS, "the loss", outputs)

    def _backward_ends(self) -> None:
        self._mark(SiteKind.BACKWARD_ENDS, "")
        self._on_device.advance()

    def _optimizer_begins(self, optimizer: Any, has_closure: bool) -> None:
        if self._step is None:
            return
        self._trained.meet_optimizer(optimizer)
        held = set(map(id, training_loop.parameters_in(optimizer)))
        for trained, tensor in self._trained.present():
            if (
                id(tensor) in held
                and not has_closure
                and tensor.is_leaf
                and tensor.grad is not None
            ):
                self._mark(SiteKind.GRADIENT, trained.name, [tensor.grad])
        self._mark_state(SiteKind.STATE_BEFORE, [optimizer], held)
        settings = training_loop.settings_hash(optimizer, training_loop.options_of(optimizer))
        self._mark(SiteKind.SETTINGS, type(optimizer).__name__, key=settings)

    def _mark_state(
        self, kind: SiteKind, optimizers: list[Any], only: set[int] | None = None
    ) -> None:
        for trained, tensor in self._trained.present():
            if only is None or id(tensor) in only:
                state = [
                    item
                    for optimizer in optimizers
                    for item in training_loop.state_tensors(optimizer, tensor)
                ]
                self._mark(kind, trained.name, [tensor, *state])

    def _collective_begins(self, call: CollectiveCall) -> None:
        lane: tuple[object, ...] = (tensors.lane_of(call),)
        if call.op in POINT_TO_POINT:
            ends = tensors.own_rank(call), call.peer
            lane += ends if call.op is Op.SEND else ends[::-1]
        self._calls_in[lane] += 1
        if self._step is not None and call.op not in (Op.BARRIER, Op.MONITORED_BARRIER):
            key = zlib.crc32(f"{lane} {self._calls_in[lane]}".encode())
            sent, received = tensors.sent_and_received(call)
            unseen(lambda: self._mark(SiteKind.COLLECTIVE, call.op.label, sent, received, key))

    def _mark(
        self,
        kind: SiteKind,
        name: str,
        read: Iterable[Any] = (),
        written: Iterable[Any] = (),
        key: int = 0,
    ) -> None:
        if self._step is not None:
            values.hash_landmark(
                kind, self._intern(name), key, _addresses(read), _addresses(written)
            )


def _addresses(some_tensors: Iterable[Any]) -> list[int]:
    return [plain_part(tensor)._cdata for tensor in some_tensors]
