"""Records every c10d collective, send and receive, whatever the backend and whoever the caller."""

import functools
import sys
import weakref
from typing import Any

from rankscope.core.capture.events import CollectiveCall
from rankscope.core.capture.source import Source, Unavailable
from rankscope.core.capture.step_signal import Pause
from rankscope.core.capture.torch_graphs import is_capturing
from rankscope.core.model.collectives import CollectiveFlag, Op, State
from rankscope_flight_recorder.capture.c10d.calls import CallWriter
from rankscope_flight_recorder.capture.c10d.groups import Groups, KnownGroup
from rankscope_flight_recorder.capture.c10d.kernels import KERNELS, Finish
from rankscope_flight_recorder.capture.c10d.native_kernels import prepare_native_kernels
from rankscope_flight_recorder.capture.c10d.operators import Operator, tensors_at
from rankscope_flight_recorder.capture.c10d.routes import Routes
from rankscope_flight_recorder.capture.device_progress import DeviceProgress
from rankscope_flight_recorder.notes import CallWhileHandling

# Arithmetic on an enum's members is slow, and this runs for every collective.
_ON_DEVICE = CollectiveFlag.ON_DEVICE.value
_CAPTURED = CollectiveFlag.CAPTURED.value
_COALESCED = CollectiveFlag.COALESCED.value
_FOLLOWED = CollectiveFlag.FOLLOWED.value

# The most that the native kernels record before Python counts: in a job with steps, only at those.
_MOST_UNCOUNTED_CALLS = 1024
_UNCOUNTED_S_WITHOUT_STEPS, _UNCOUNTED_S_WITH_STEPS = 1.0, 60.0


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
        self._routes = self.session.kept(Routes)
        self._has_steps = False
        self._counted_at_step = self._log.newest, self.session.step_finished.turn
        self._calls = CallWriter(self._log.calls)
        self._groups.rejoin()
        self.subscribe(self.session.group_created, lambda _: self._groups.discover())
        self.on_stop(KERNELS.remove)
        if unknown := KERNELS.install(self._observe, native=prepare_native_kernels()):
            self.session.gap(f"the arguments of c10d::{', '.join(unknown)} are not recorded")
        if KERNELS.are_native:
            self._routes.start(self)
            self.subscribe(self.session.step_finished, self._count_at_step)

    def _observe(self, operator: Operator, args: tuple[Any, ...]) -> Finish | None:
        if not self.running:
            self._routes.forget()  # a record of only some calls would give them wrong numbers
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
            number = self._log.issue(group, operator.code, call, peer, tag, flags)
            if (error := sys.exc_info()[1]) is not None and id(error) != self._last_handled:
                self._note_handling(error)
            self._count_if_due(number)
            event = CollectiveCall(
                number, operator.op, process_group, group, known.members, peer, inputs, outputs,
                _is_async(operator, args), stays_in_python=known.awaits_attempt_id,
            )  # fmt: skip
            return self._begin(event, operator, flags)
        except Exception as error:
            self._routes.forget()
            self.session.fail(self, error)
            return None

    def _begin(self, call: CollectiveCall, operator: Operator, flags: int) -> Finish:
        if not operator.blocks:
            self._routes.begins.emit(call)
        self._begins.emit(call)
        if operator.blocks:
            self._log.mark(call.id, State.STARTED)
            return functools.partial(self._finish_blocking, call, flags)
        return functools.partial(self._finish, self._log.hand_over(call.id, flags), call, flags)

    def _finish(
        self, take_back: Finish, call: CollectiveCall, flags: int, result: Any, raised: bool
    ) -> None:
        take_back(result, raised)
        if raised:
            self._routes.refused.emit(call)
        else:
            call.work = result[-1] if isinstance(result, tuple) else result
            self._routes.issued.emit(call)
            self._issued.emit(call)
            self._teach(call, flags)

    def _finish_blocking(self, call: CollectiveCall, flags: int, _: Any, raised: bool) -> None:
        self._log.mark(call.id, State.FAILED if raised else State.DONE)
        self._teach(call, flags)

    def _teach(self, call: CollectiveCall, flags: int) -> None:
        if self.running and not call.stays_in_python and not flags & (_CAPTURED | _COALESCED):
            self._routes.learn(call, on_device=bool(flags & _ON_DEVICE))

    def _count_at_step(self, _: int) -> Pause:
        """Pauses while the calls, at the pace of the last steps, stay far from the limit."""
        self._has_steps = True
        newest, turn = self._log.newest, self.session.step_finished.turn
        if newest:
            self._count_if_due(newest)
        self._postpone_count(newest)
        calls, steps = newest - self._counted_at_step[0], turn - self._counted_at_step[1]
        self._counted_at_step = newest, turn
        steps_to_limit = _MOST_UNCOUNTED_CALLS * steps // (calls + 1)
        return Pause(min(steps_to_limit // 4, 2 * steps), _UNCOUNTED_S_WITH_STEPS / 4)

    def _count_if_due(self, number: int) -> None:
        hook = self._routes.hook
        if number >= self._next_count or (hook and hook.is_count_due()):
            self._next_count = number + 1 + min(number // 24, 63)
            self._postpone_count(number)
            self.session.collectives_counted.emit(number)

    def _postpone_count(self, number: int) -> None:
        if not (hook := self._routes.hook):
            return
        if self._has_steps:
            hook.count_again_after(_MOST_UNCOUNTED_CALLS, _UNCOUNTED_S_WITH_STEPS)
        else:
            calls = min(number // 24, _MOST_UNCOUNTED_CALLS)
            hook.count_again_after(calls, _UNCOUNTED_S_WITHOUT_STEPS)

    def _note_handling(self, error: BaseException) -> None:
        """A barrier in a `finally` turns one rank's exception into a hang that hides it."""
        self._last_handled = id(error)
        if self._routes.hook:
            self._routes.hook.set_noted_exception(id(error))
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
