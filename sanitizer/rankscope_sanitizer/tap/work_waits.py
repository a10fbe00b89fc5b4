"""Follows each `Work` that an asynchronous c10d call hands to Python, until it is settled.

Work that stays in C++, as that of DDP's buckets and of functional collectives, never shows here.
"""

import enum
import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from rankscope.core.capture.events import CollectiveCall, Signal
from rankscope.core.capture.source import Source, Unavailable, shield
from rankscope.core.model.collectives import Op

if TYPE_CHECKING:
    from rankscope.core.capture.session import Session

_ISSUING_METHODS = (
    "_allgather_base", "_reduce_scatter_base", "all_gather_single", "all_gather_single_coalesced",
    "all_to_all_single", "allgather", "allgather_coalesced", "allgather_into_tensor_coalesced",
    "allreduce", "allreduce_coalesced", "alltoall", "alltoall_base", "barrier", "broadcast",
    "gather", "gather_into_tensor", "gather_single", "recv", "recv_anysource", "reduce",
    "reduce_scatter", "reduce_scatter_single", "reduce_scatter_single_coalesced",
    "reduce_scatter_tensor_coalesced", "scatter", "send",
)  # fmt: skip


class Outcome(enum.Enum):
    WAITED = "waited"
    """A wait was called, or `is_completed` said yes."""
    HANDED_OVER = "handed over"
    """Its future was taken or C++ took it over, so its waits can no longer be seen."""
    DROPPED = "dropped"
    """Python let go of it with neither. This is reported from a weakref callback."""


_SETTLING_METHODS = {
    "wait": Outcome.WAITED,
    "synchronize": Outcome.WAITED,
    "block_current_stream": Outcome.WAITED,
    "is_completed": Outcome.WAITED,
    "get_future": Outcome.HANDED_OVER,
    "get_future_result": Outcome.HANDED_OVER,
    "boxed": Outcome.HANDED_OVER,
}


@dataclass(eq=False)
class OpenWork:
    """Safe to keep: it holds neither the `Work` nor a tensor."""

    op: Op
    group: int
    stack: int
    step: int
    outcome: Outcome | None = None
    """The latest one: on a device, each stream that uses the result waits for itself."""


class Issued(NamedTuple):
    work: OpenWork
    calls: Sequence[CollectiveCall]
    """Several if they were coalesced. Keeping them would keep their tensors alive."""


def watch_work(
    source: Source, issued: Callable[[Issued], object], settled: Callable[[OpenWork], object]
) -> None:
    """Tells the source until it stops. `settled` is called again for each further wait."""
    import torch.distributed as dist

    if not dist.is_available():
        raise Unavailable("this torch was built without torch.distributed", expected=True)
    waits = source.session.kept(WorkWaits)
    if not waits.issued.listeners:
        waits.start()
    source.on_stop(waits.stop_if_unused)
    source.subscribe(waits.issued, issued)
    source.subscribe(waits.settled, settled)


class _Thread(threading.local):
    calls: list[CollectiveCall] | None = None
    """Those made by the `ProcessGroup` method that is running."""
    coalesced: list[CollectiveCall] | None = None


class WorkWaits(Source):
    """One for each dump, shared by its subscribers and running while it has any."""

    name = "work_waits"
    description = "waits on the Work of asynchronous collectives"

    def __init__(self, session: "Session") -> None:
        super().__init__(session)
        self.issued: Signal[Issued] = Signal()
        self.settled: Signal[OpenWork] = Signal()
        self._thread = _Thread()
        self._open: dict[int, tuple[OpenWork, weakref.ref[Any]]] = {}
        self._follow = self.guard(self._follow_work)
        self._settle = self.guard(self._settle_work)

    def start(self) -> None:
        from torch.distributed import ProcessGroup, Reducer, Work

        self.running = True
        self.subscribe(self.session.collective_issued, self._collect)
        self.on_stop(self._open.clear)
        for name in _ISSUING_METHODS:
            self._wrap(ProcessGroup, name, self._issuing)
        self._wrap(ProcessGroup, "_start_coalescing", self._starting_to_coalesce)
        self._wrap(ProcessGroup, "_end_coalescing", self._ending_to_coalesce)
        self._wrap(Reducer, "_set_forward_pass_work_handle", self._taking_over)
        for name in _SETTLING_METHODS:
            self._wrap(Work, name, self._settling)

    def stop_if_unused(self) -> None:
        if not self.issued.listeners:
            self.stop()

    def _wrap(self, owner: Any, name: str, wrap: Callable[[Any, str], Callable[..., Any]]) -> None:
        if name in vars(owner):
            original = getattr(owner, name)
            self.patch(owner, name, functools.wraps(original)(shield(wrap(original, name))))

    def _collect(self, call: CollectiveCall) -> None:
        if self._thread.calls is not None and call.is_async is not False:
            self._thread.calls.append(call)

    def _issuing(self, original: Any, name: str) -> Callable[..., Any]:
        thread = self._thread

        def issue(*args: Any, **kwargs: Any) -> Any:
            calls: list[CollectiveCall] = []
            outer, thread.calls = thread.calls, calls
            try:
                work = original(*args, **kwargs)
            finally:
                thread.calls = outer
            if thread.coalesced is not None:
                thread.coalesced += calls
            elif calls:
                self._follow(work, calls)
            return work

        return issue

    def _starting_to_coalesce(self, original: Any, name: str) -> Callable[..., Any]:
        def start(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            self._thread.coalesced = []
            return result

        return start

    def _ending_to_coalesce(self, original: Any, name: str) -> Callable[..., Any]:
        def end(*args: Any, **kwargs: Any) -> Any:
            calls, self._thread.coalesced = self._thread.coalesced, None
            work = original(*args, **kwargs)
            if calls:
                self._follow(work, calls)
            return work

        return end

    def _settling(self, original: Any, name: str) -> Callable[..., Any]:
        outcome, is_query = _SETTLING_METHODS[name], name == "is_completed"

        def settle(work: Any, *args: Any, **kwargs: Any) -> Any:
            if not is_query:  # first: gloo fills in a reduce_scatter's result within the wait
                self._settle(id(work), outcome)
            result = original(work, *args, **kwargs)
            if is_query and result:
                self._settle(id(work), outcome)
            return result

        return settle

    def _taking_over(self, original: Any, name: str) -> Callable[..., Any]:
        def take_over(reducer: Any, work: Any, *args: Any, **kwargs: Any) -> Any:
            self._settle(id(work), Outcome.HANDED_OVER)
            return original(reducer, work, *args, **kwargs)

        return take_over

    def _follow_work(self, work: Any, calls: list[CollectiveCall]) -> None:
        if work is None:
            return
        key = id(work)
        record = OpenWork(calls[0].op, calls[0].group, self.recorder.stack(), self.recorder.step)
        self._open[key] = record, weakref.ref(work, lambda _: self._settle(key, Outcome.DROPPED))
        self.issued.emit(Issued(record, calls))

    def _settle_work(self, key: int, outcome: Outcome) -> None:
        dropped = outcome is Outcome.DROPPED
        entry = self._open.pop(key, None) if dropped else self._open.get(key)
        if entry and not (dropped and entry[0].outcome):
            entry[0].outcome = outcome
            self.settled.emit(entry[0])
