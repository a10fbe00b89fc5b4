"""Tells native/nccl/counters.h which of torch's numbers stands for each NCCL collective."""

import os
import threading
from collections.abc import Callable
from typing import Any

from rankscope.core.capture.events import CollectiveCall
from rankscope.core.capture.source import Source, Unavailable, forwarding
from rankscope.core.capture.torch_support import has_nvidia_driver
from rankscope.core.model.collectives import POINT_TO_POINT
from rankscope_flight_recorder.capture.c10d.groups import Groups

_BUFFER_SIZES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
_STILL_RECORDED = "The calls themselves are still recorded."


def require_nccl() -> None:
    import torch.distributed as dist

    if not dist.is_available() or not dist.is_nccl_available():
        raise Unavailable("this torch is built without NCCL", expected=True)


class NcclCounters(Source):
    name = "nccl"
    description = "which NCCL collectives have finished"

    def start(self) -> None:
        import torch

        from rankscope._native import nccl

        require_nccl()
        _require_counters(torch)
        self._native, self._cuda = nccl, torch.device("cuda")
        self._groups = self.session.kept(Groups)
        self._backend_ids: dict[int, int | None] = {}
        """torch's own id of each of our groups, or None where its counters are of no use."""
        self._names: dict[int, str] = {}
        self._routes: set[tuple[int, int | None]] = set()
        self._pausing_threads: set[int] = set()
        try:
            nccl.start_counters(self._groups.log)
        except RuntimeError as error:
            raise Unavailable(
                str(error), _STILL_RECORDED, expected=not has_nvidia_driver()
            ) from error
        self.on_stop(nccl.stop_counters)
        self.subscribe(self.session.collective_begins, self._or_stop(self._before_call))
        self.subscribe(self.session.collective_issued, self._or_stop(self._after_call))
        self.subscribe(self.session.group_created, self._resume)
        c10d = torch.distributed.distributed_c10d
        # Every way to make a group names it first, and every way to end one unregisters it.
        for name, hook in (
            ("_process_group_name", self._pause),
            ("_unregister_process_group", self._abandon),
            ("_unregister_all_process_groups", self._abandon),
        ):
            self.patch(c10d, name, forwarding(getattr(c10d, name), self.guard(hook)))

    def finish(self) -> None:
        self._native.stop_counters()

    def _or_stop(self, hook: Callable[[CollectiveCall], None]) -> Callable[[CollectiveCall], None]:
        """After an error no more calls are followed, and the last reading would leave them open."""

        def stopping(call: CollectiveCall) -> None:
            try:
                hook(call)
            except Exception:
                self._native.stop_counters()
                raise

        return stopping

    def _before_call(self, call: CollectiveCall) -> None:
        is_message = call.op in POINT_TO_POINT
        route = call.group, call.peer if is_message else None
        if route in self._routes:
            return
        self._routes.add(route)
        self._pause()  # the first call sets up a communicator
        if is_message:
            # Messages have numbers of their own, which torch writes to the same counter.
            self._backend_ids[call.group] = None
            self._native.abandon_group(call.group)
        elif call.group not in self._backend_ids:
            self._backend_ids[call.group] = self._backend_id(call)
            self._names[call.group] = call.process_group.group_name

    def _after_call(self, call: CollectiveCall) -> None:
        if (backend_id := self._backend_ids.get(call.group)) is not None:
            number = self._backend(call.process_group)._get_sequence_number_for_group()
            self._native.follow_collective(call.id, backend_id, number)
        if self._pausing_threads:
            self._resume()

    def _backend_id(self, call: CollectiveCall) -> int | None:
        known = self._groups.known.get(call.process_group)
        if not known or call.group not in (known.only_id, known.ids.get("cuda")):
            return None
        try:
            backend = self._backend(call.process_group)
        except RuntimeError:
            return None
        return int(backend.uid) if type(backend).__name__ == "ProcessGroupNCCL" else None

    def _backend(self, process_group: Any) -> Any:
        backend = process_group._get_backend(self._cuda)
        return getattr(backend, "wrapped_pg", backend)  # under TORCH_DISTRIBUTED_DEBUG=DETAIL

    def _abandon(self, name: str | None = None) -> None:
        """The group's watchdog has gone, so its counters stand still."""
        for group in [group for group, own in self._names.items() if name in (None, own)]:
            del self._names[group]
            self._backend_ids[group] = None
            self._native.abandon_group(group)

    def _pause(self, *_: object, **__: object) -> None:
        self._pausing_threads.add(threading.get_ident())
        self._native.pause_counters(True)

    def _resume(self, _: None = None) -> None:
        self._pausing_threads.discard(threading.get_ident())
        if not self._pausing_threads:
            self._native.pause_counters(False)


def _require_counters(torch: Any) -> None:
    if getattr(torch.version, "hip", None):
        reason = "on ROCm, reading torch's counters also dumps each communicator, which can hang"
        raise Unavailable(reason, _STILL_RECORDED, expected=True)
    variable = next((name for name in _BUFFER_SIZES if name in os.environ), None)
    if variable and os.environ[variable].strip() == "0":
        raise Unavailable(f"{variable}=0 turns torch's counters off", _STILL_RECORDED)
