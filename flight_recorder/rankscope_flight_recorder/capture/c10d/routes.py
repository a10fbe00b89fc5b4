"""Teaches native/collectives/hook.h what Python found for a call, so that it can take the next."""

import weakref
from typing import TYPE_CHECKING, Any

from rankscope.core.capture.events import CollectiveCall, Signal
from rankscope.core.capture.source import Source
from rankscope.core.capture.torch_graphs import follow_captures
from rankscope_flight_recorder.capture.c10d.groups import Groups
from rankscope_flight_recorder.capture.c10d.operators import REDUCE_OPS

if TYPE_CHECKING:
    from rankscope._native.collectives import Hook
    from rankscope.core.capture.session import Session


class Routes:
    """One for each dump. A route is an operation with its group, device, and root or peer."""

    def __init__(self, session: "Session") -> None:
        self.begins: Signal[CollectiveCall] = Signal()
        self.issued: Signal[CollectiveCall] = Signal()
        """As the session's two, but only sure to be sent for the first call on each route."""
        self.refused: Signal[CollectiveCall] = Signal()
        """Instead of `issued`, if the call raised. One that blocks sends none of the three."""
        self.hook: Hook | None = None
        """None while Python records every call."""
        self._session = session
        self._taught_groups: dict[int, weakref.ref[Any]] = {}
        self._open_captures: set[int] = set()

    def start(self, source: Source) -> None:
        from rankscope._native import collectives

        hook = self.hook = self._session.kept(_create_hook)
        source.on_stop(self._stop)
        self._open_captures.clear()
        hook.set_is_capturing(False)
        hook.count_again_after(0, 0)
        for signal in (self._session.collective_begins, self._session.collective_issued):
            signal.on_change = self._follow_listeners
        self._follow_listeners()
        source.subscribe(self._session.group_created, self.forget)
        source.subscribe(self._session.settings_applied, self.forget)
        follow_captures(source, self._begin_capture, self._end_capture)
        collectives.set_hook(hook)

    def learn(self, call: CollectiveCall, *, on_device: bool) -> None:
        if (hook := self.hook) and (address := hook.learn(call.group, call.peer, on_device)):
            # Another group may get the address once this one is freed.
            self._taught_groups[address] = weakref.ref(
                call.process_group, lambda _: hook.forget_group(address)
            )

    def forget(self, _: object = None) -> None:
        """Python gets the next call on every route."""
        if self.hook:
            self.hook.forget_all()
        self._taught_groups.clear()

    def _stop(self) -> None:
        from rankscope._native import collectives

        collectives.set_hook(None)
        self.forget()
        self.hook = None

    def _follow_listeners(self) -> None:
        session = self._session
        if self.hook:
            listeners = session.collective_begins.listeners + session.collective_issued.listeners
            self.hook.set_has_listeners(bool(listeners))

    def _begin_capture(self, graph: object) -> None:
        self._open_captures.add(id(graph))
        if self.hook:
            self.hook.set_is_capturing(True)

    def _end_capture(self, graph: object) -> None:
        self._open_captures.discard(id(graph))
        if self.hook:
            self.hook.set_is_capturing(bool(self._open_captures))


def _create_hook(session: "Session") -> "Hook":
    from torch.distributed import distributed_c10d

    from rankscope._native import collectives

    open_batches = distributed_c10d._world.pg_coalesce_state
    return collectives.Hook.create(session.kept(Groups).log, open_batches, REDUCE_OPS)
