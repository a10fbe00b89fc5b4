"""Records every c10d collective, send and receive, whatever the backend and whoever the caller."""

import functools
import sys
import weakref
from typing import Any

from rankscope.core.capture.events import CollectiveCall
from rankscope.core.capture.source import Source, Unavailable
from rankscope.core.capture.torch_graphs import is_capturing
from rankscope.core.model.collectives import CollectiveFlag, Op, State
from rankscope_flight_recorder.capture.c10d.calls import CallWriter
from rankscope_flight_recorder.capture.c10d.groups import Groups, KnownGroup
from rankscope_flight_recorder.capture.c10d.kernels import KERNELS, Finish
from rankscope_flight_recorder.capture.c10d.operators import Operator, tensors_at
from rankscope_flight_recorder.capture.device_progress import DeviceProgress
from rankscope_flight_recorder.notes import CallWhileHandling

# Arithmetic on an enum's members is slow, and this runs for every collective.
_ON_DEVICE = CollectiveFlag.ON_DEVICE.value
_CAPTURED = CollectiveFlag.CAPTURED.value
_COALESCED = CollectiveFlag.COALESCED.value
_FOLLOWED = CollectiveFlag.FOLLOWED.value


class Collectives(Source):
    name = "collectives"
    description = "collectives, sends and receives, with their arguments and stacks"

    def start(self) -> None:
        import torch
        import torch.distributed as dist

        from rankscope._native import capture

        if not dist.is_available():
            raise Unavailable("this torch was built without torch.distributed", expected=True)
        capture.watch_native_errors()
        self._torch = torch
        self._open_batches = dist.distributed_c10d._world.pg_coalesce_state
        self._last_handled = self._next_count = 0
        self._unbox = dist.ProcessGroup.unbox
        self._last_group: tuple[Any, Any] = (lambda: None), None
        self._begins, self._issued = self.session.collective_begins, self.session.collective_issued
        self._groups = self.session.kept(Groups)
        self._log = self._groups.log
        self._issue, self._hand_over = self._log.issue, self._log.hand_over
        self._calls = CallWriter(self._log.calls)
        self._groups.rejoin()
        self.subscribe(self.session.group_created, lambda _: self._groups.discover())
        self.on_stop(KERNELS.remove)
        if unknown := KERNELS.install(self._observe):
            self.session.gap(f"the arguments of c10d::{', '.join(unknown)} are not recorded")

    def _observe(self, operator: Operator, args: tuple[Any, ...]) -> Finish | None:
        """This runs for every collective, with cold caches, so the usual call takes few turns."""
        if not self.running:
            return None
        try:
            process_group = self._unbox(args[operator.process_group])
            last, known = self._last_group
            if last() is not process_group:
                known = self._groups.known.get(process_group) or self._groups.add(process_group)
                self._last_group = weakref.ref(process_group), known
            if known.awaits_attempt_id:
                self._groups.count_call_in_world(known)
            inputs = tensors_at(args, operator.reads)
            outputs = inputs if operator.in_place else tensors_at(args, operator.writes)
            if not (tensors := inputs or outputs or tensors_at(args, 0)):
                return None  # torch refuses it, so no peer ever sees it
            first = tensors[0]
            flags = (
                0
                if first.is_cpu
                else self._device_flags(first.device, operator, known, process_group)
            )
            group = known.only_id or known.ids.get(first.device.type, 0)
            peer = -1 if operator.peer is None else _global_rank(known, args[operator.peer])
            # A device's backend pairs messages by their order alone.
            tag = 0 if operator.tag is None or flags else args[operator.tag] & 0x7FFFFFFF
            call = self._calls.id_of(operator, args, inputs, outputs)
            number = self._issue(group, operator.code, call, peer, tag, flags)
            if (error := sys.exc_info()[1]) is not None and id(error) != self._last_handled:
                self._note_handling(error)
            if number >= self._next_count:
                self._next_count = number + 1 + min(number // 24, 63)
                self.session.collectives_counted.emit(number)
            if operator.blocks or self._begins.listeners or self._issued.listeners:
                event = CollectiveCall(
                    number, operator.op, process_group, group, known.members, peer, inputs,
                    outputs, _is_async(operator, args),
                )  # fmt: skip
                return self._begin_announced(event, operator, flags)
            return self._hand_over(number, flags)
        except Exception as error:
            self.session.fail(self, error)
            return None

    def _begin_announced(self, event: CollectiveCall, operator: Operator, flags: int) -> Finish:
        self._begins.emit(event)
        if operator.blocks:
            self._log.mark(event.id, State.STARTED)
            return functools.partial(self._finish_blocking, event.id)
        return functools.partial(self._finish_announced, self._hand_over(event.id, flags), event)

    def _finish_announced(
        self, finish: Finish, event: CollectiveCall, result: Any, raised: bool
    ) -> None:
        finish(result, raised)
        if not raised:
            event.work = result[-1] if isinstance(result, tuple) else result
            self._issued.emit(event)

    def _finish_blocking(self, number: int, result: Any, raised: bool) -> None:
        self._log.mark(number, State.FAILED if raised else State.DONE)

    def _note_handling(self, error: BaseException) -> None:
        """A barrier in a `finally` turns one rank's exception into a hang that hides it."""
        self._last_handled = id(error)
        stack = self.session.intern_traceback(error.__traceback__)
        self.session.record(CallWhileHandling(error=repr(error)[:200], stack=stack))

    def _device_flags(
        self, device: Any, operator: Operator, known: KnownGroup, process_group: Any
    ) -> int:
        # Before `set_device`, a barrier's dummy tensor lies on GPU 0 in every rank.
        is_chosen = operator.op is not Op.BARRIER
        if is_chosen and "device" not in self.session.process:
            self.session.describe(device=device.index)
        if device.type in known.staged_on_host:
            return 0
        if is_capturing(getattr(self._torch, device.type, None)):
            return _ON_DEVICE | _CAPTURED
        flags = _ON_DEVICE
        if process_group in self._open_batches:
            flags |= _COALESCED
        progress = self.session.sources.get(DeviceProgress.name)
        if isinstance(progress, DeviceProgress) and progress.follows(device, may_switch=is_chosen):
            flags |= _FOLLOWED
        return flags


def _global_rank(known: KnownGroup, rank_in_group: int) -> int:
    return known.members[rank_in_group] if 0 <= rank_in_group < len(known.members) else -1


def _is_async(operator: Operator, args: tuple[Any, ...]) -> bool | None:
    if operator.async_op is None:
        return None
    # The dispatcher leaves out trailing arguments that have their default, which here is True.
    return bool(args[operator.async_op]) if operator.async_op < len(args) else True
