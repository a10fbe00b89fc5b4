"""Follows collectives from their issue to their wait, and notes each operator that races."""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from rankscope._native import values
from rankscope.core.capture.events import CollectiveCall
from rankscope.core.capture.source import Source
from rankscope.core.model.collectives import POINT_TO_POINT, Op
from rankscope_sanitizer.race.capture.access import Access, Actor, Race
from rankscope_sanitizer.race.capture.cuda_streams import CudaStreams, Runtime
from rankscope_sanitizer.race.capture.flights import Flight, Flights
from rankscope_sanitizer.race.notes import LateWait, NotedAccess, RaceNote
from rankscope_sanitizer.tap import tensors
from rankscope_sanitizer.tap.compiled import has_compiled_kernels
from rankscope_sanitizer.tap.extent import Extent, Overlap
from rankscope_sanitizer.tap.operators import OPERATORS, Role, open_tap
from rankscope_sanitizer.tap.work_waits import Issued, OpenWork, Outcome, watch_work

_MOST_NOTES = 24
_NAMES_FOR_PEOPLE = {"resolve_neg": "tolist or numpy"}


class RaceCheck:
    def __init__(self, source: Source, runtime: Runtime | None = None) -> None:
        open_tap()
        runtime = runtime or Runtime()
        self._session = session = source.session
        self._flights = Flights()
        self._of_work: weakref.WeakKeyDictionary[OpenWork, list[Flight]]
        self._of_work = weakref.WeakKeyDictionary()
        self._noted: set[object] = set()
        self._streams = CudaStreams(source, runtime) if runtime.is_built() else None
        if torch.distributed.is_available():
            watch_work(source, self._work_issued, self._work_settled)
        source.subscribe(session.collective_issued, self._issued)
        source.subscribe(session.step_finished, lambda _: self._say_what_is_unseen())
        source.on_stop(values.stop_access_check)
        values.start_access_check(source.guard(self.ran), self._streams is not None)

    def finish(self) -> None:
        values.stop_access_check()
        self._say_what_is_unseen()

    def ran(self, number: int, outermost: int, told: Sequence[tuple[Any, bool]]) -> None:
        touched = [(Extent._make(extent), writes) for extent, writes in told]
        if OPERATORS[number].role is Role.WAIT:
            for flight in self._flights.writing_to(touched[0][0].storage):
                self._land(flight, Outcome.WAITED)
        else:
            name = OPERATORS[outermost].name
            self._touch(self._actor(_NAMES_FOR_PEOPLE.get(name, name)), touched)

    def _say_what_is_unseen(self) -> None:
        if has_compiled_kernels():
            self._session.gap(
                "the race check does not see what the kernels that torch.compile generated touch",
                "To have those checked too, run once with TORCH_COMPILE_DISABLE=1.",
            )

    def _actor(self, name: str, *, is_collective: bool = False) -> Actor:
        recorder = self._session.recorder
        in_backward = torch._C._current_graph_task_id() >= 0
        return Actor(name, recorder.stack(), recorder.step, is_collective, in_backward)

    def _touch(self, actor: Actor, touched: Sequence[tuple[Extent, bool]]) -> None:
        if touched[0][0].device is None:
            self._note(self._flights.races(Access(actor, *touch) for touch in touched))
        elif self._streams:
            self._note(self._streams.launch(actor, touched))

    def _issued(self, call: CollectiveCall) -> None:
        if values.inside_functional_collective():
            if flight := self._take_off(call):
                flight.is_functional = True
        elif call.op is Op.BARRIER and call.is_async is False:
            for flight in self._flights.before_barrier(call.process_group):
                self._land(flight, Outcome.WAITED)
        else:
            touched = _touched_by(call)
            # Until its Work reaches Python, an asynchronous call on a device is on no known stream.
            if touched and (touched[0][0].device is None or call.is_async is False):
                self._touch(self._actor(call.op.label, is_collective=True), touched)

    def _work_issued(self, issued: Issued) -> None:
        flights = [self._take_off(call) for call in issued.calls]
        self._of_work[issued.work] = [flight for flight in flights if flight]

    def _take_off(self, call: CollectiveCall) -> Flight | None:
        actor = self._actor(call.op.label, is_collective=True)
        touched = _touched_by(call)
        flight = Flight(
            actor,
            weakref.ref(call.process_group),
            [Access(actor, *touch) for touch in touched],
            [tensors.pin_identity(tensor) for tensor in (*call.inputs, *call.outputs) if touched],
            waited_for_by_barriers=call.op not in POINT_TO_POINT,
        )
        if call.op is Op.BARRIER:
            flight.covers = self._flights.before_barrier(call.process_group)
        elif touched and touched[0][0].device is not None:
            if not self._streams:
                return None
            lane = call.group, call.peer if call.op in POINT_TO_POINT else None
            races, flight.clock = self._streams.launch_collective(actor, touched, lane)
            self._note(races)
        self._flights.add(flight)
        return flight

    def _work_settled(self, work: OpenWork) -> None:
        if work.outcome in (Outcome.WAITED, Outcome.HANDED_OVER):
            for flight in self._of_work.get(work, ()):
                for ended in (*flight.covers, flight):
                    self._land(ended, work.outcome)

    def _land(self, flight: Flight, outcome: Outcome) -> None:
        self._flights.remove(flight)
        actor = flight.actor
        if outcome is Outcome.HANDED_OVER:
            actor.is_followed = False
        elif flight.clock is not None and self._streams:
            self._streams.wait(flight.clock, flight.accesses[0].extent.device)
        if actor.was_raced:
            actor.was_raced = False
            waiter = self._session.recorder.stack()
            self._session.record(LateWait(of_stack=actor.stack, stack=waiter))

    def _note(self, races: Iterable[Race]) -> None:
        for earlier, later, overlap in races:
            lines = earlier.actor.stack, later.actor.stack
            if lines not in self._noted and len(self._noted) < _MOST_NOTES:
                self._noted.add(lines)
                earlier.actor.was_raced = True
                note = RaceNote(
                    earlier=_described(earlier),
                    later=_described(later),
                    certain=overlap is Overlap.CERTAIN,
                    reused=earlier.was_freed,
                )
                self._session.record(note)


def _touched_by(call: CollectiveCall) -> list[tuple[Extent, bool]]:
    sent, received = tensors.sent_and_received(call)
    written = {id(tensor) for tensor in received}
    pairs = [(tensor, True) for tensor in received]
    pairs += [(tensor, False) for tensor in sent if id(tensor) not in written]
    return [(extent, writes) for tensor, writes in pairs if (extent := tensors.extent_of(tensor))]


def _described(access: Access) -> NotedAccess:
    actor, extent = access.actor, access.extent
    return NotedAccess(
        name=actor.name,
        stack=actor.stack,
        writes=access.writes,
        bytes=(extent.start - extent.base, extent.end - extent.base),
        collective=actor.is_collective,
        stream=actor.stream if isinstance(actor.stream, int) else None,
    )
