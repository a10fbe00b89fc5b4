"""Tells native/nccl/counters.h which of torch's numbers stands for each NCCL collective."""

import os
import re
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from rankscope.core.capture.events import CollectiveCall
from rankscope.core.capture.source import Source, Unavailable
from rankscope.core.capture.torch_support import has_nvidia_driver
from rankscope.core.capture.wrappers import wrap
from rankscope.core.model.collectives import POINT_TO_POINT
from rankscope_flight_recorder.capture.c10d.groups import Groups
from rankscope_flight_recorder.capture.c10d.routes import Routes

_BUFFER_SIZES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
_ERROR_HANDLING = ("TORCH_NCCL_ASYNC_ERROR_HANDLING", "NCCL_ASYNC_ERROR_HANDLING")
_SURVIVES_ERRORS = ("0", "2")
_EVENTS_TELL = "Events on the device still tell which collectives have finished."


class _Followed(NamedTuple):
    name: str
    backend_id: int
    """torch's own."""


def require_nccl() -> None:
    import torch.distributed as dist

    if not dist.is_available() or not dist.is_nccl_available():
        raise Unavailable("this torch is built without NCCL", expected=True)


def why_no_counters(torch_version: str) -> Unavailable | None:
    """For `doctor`. A job finds out by looking, whatever the version."""
    release = tuple(map(int, re.findall(r"\d+", torch_version)[:3]))
    has_recorder = release == (2, 7, 0) or release >= (2, 11)
    if (size := _setting(_BUFFER_SIZES)) is not None:
        has_recorder = size != "0"
    return None if has_recorder else _recorder_is_off()


class NcclCounters(Source):
    name = "nccl"
    description = "which NCCL collectives have finished, from torch's counters"

    def start(self) -> None:
        import torch

        from rankscope._native import nccl

        require_nccl()
        if getattr(torch.version, "hip", None):
            reason = "on ROCm, reading torch's counters also dumps each communicator and can hang"
            raise Unavailable(reason, _EVENTS_TELL, expected=True)
        self._native, self._cuda = nccl, torch.device("cuda")
        self._groups = self.session.kept(Groups)
        self._routes = self.session.kept(Routes)
        self._followed: dict[int, _Followed | None] = {}
        """By our id of the group. None where its counters are of no use."""
        self._connected: set[tuple[int, int | None]] = set()
        self._pausing_threads: set[int] = set()
        self._has_seen_counters = False
        try:
            nccl.start_counters(self._groups.log)
        except RuntimeError as error:
            raise Unavailable(str(error), _EVENTS_TELL, expected=not has_nvidia_driver()) from error
        self.on_stop(nccl.stop_counters)
        self.subscribe(self._routes.begins, self._or_stop(self._before_call))
        self.subscribe(self._routes.issued, self._or_stop(self._after_call))
        self.subscribe(self._routes.refused, self._resume)
        self.subscribe(self.session.group_created, self._resume)
        c10d = torch.distributed.distributed_c10d
        self._native_class = getattr(c10d, "ProcessGroupNCCL", None)
        # Every way to make a group names it first, and every way to end one unregisters it.
        wrap(self, c10d, "_process_group_name", self.guard(self._before_new_group))
        wrap(self, c10d, "_unregister_process_group", self.guard(self._abandon))
        wrap(self, c10d, "_unregister_all_process_groups", self.guard(self._abandon))
        wrap(self, c10d.ProcessGroup, "abort", self.guard(self._abort_group))
        for method in ("abort", "_abort") if hasattr(c10d, "ProcessGroupNCCL") else ():
            wrap(self, c10d.ProcessGroupNCCL, method, self.guard(self._abort_backend))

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
        if _communicator_of(call) in self._connected:
            return
        self._pause()  # the first call sets it up
        if call.op in POINT_TO_POINT:
            # Messages have numbers of their own, which torch writes to the same counter.
            self._followed[call.group] = None
            self._native.abandon_group(call.group)
        elif call.group not in self._followed:
            self._followed[call.group] = self._follow(call)

    def _after_call(self, call: CollectiveCall) -> None:
        self._connected.add(_communicator_of(call))
        if followed := self._followed.get(call.group):
            backend = self._backend(call.process_group)
            number = backend._get_sequence_number_for_group()
            # Inside a batch the call has no number yet, and torch may not list the group.
            if not self._has_seen_counters and number and self._pausing_threads:
                if not self._native.is_counted(followed.backend_id):
                    raise _recorder_is_off()
                self._has_seen_counters = True
            if not self._native.follow_collective(call.id, followed.backend_id, number):
                self._followed[call.group] = None
                self._native.abandon_group(call.group)
            elif not self._follows_natively(call.group, followed, backend, number):
                call.stays_in_python = True
        if self._pausing_threads:
            self._resume()
        if self._pausing_threads:  # another thread, whose next call ends its pause
            call.stays_in_python = True

    def _follows_natively(self, group: int, followed: _Followed, backend: Any, number: int) -> bool:
        """A subclass in Python would need the GIL to tell its number."""
        if not self._routes.hook or type(backend) is not self._native_class:
            return False
        return self._native.read_numbers_from(group, followed.backend_id, backend, number)

    def _follow(self, call: CollectiveCall) -> _Followed | None:
        known = self._groups.known.get(call.process_group)
        if not known or call.group not in (known.only_id, known.ids.get("cuda")):
            return None
        try:
            backend = self._backend(call.process_group)
        except RuntimeError:
            return None
        if not hasattr(backend, "uid"):
            if "nccl" in backend.name().lower():
                self.session.gap(f"the {backend.name()} backend keeps no counters", _EVENTS_TELL)
            return None
        # Read here, as torch does, because a script may set it after importing torch.
        if (handling := _setting(_ERROR_HANDLING)) in _SURVIVES_ERRORS:
            reason = f"with {_ERROR_HANDLING[0]}={handling}, torch counts failed calls as finished"
            raise Unavailable(reason, _EVENTS_TELL)
        return _Followed(call.process_group.group_name, int(backend.uid))

    def _backend(self, process_group: Any) -> Any:
        backend = process_group._get_backend(self._cuda)
        return getattr(backend, "wrapped_pg", backend)  # under TORCH_DISTRIBUTED_DEBUG=DETAIL

    def _abandon(self, name: str | None = None) -> None:
        """The group's watchdog has gone, so its counters stand still."""
        self._end(self._native.abandon_group, lambda followed: name in (None, followed.name))

    def _abort_group(self, process_group: Any) -> None:
        name = process_group.group_name
        self._end(self._native.abort_group, lambda followed: followed.name == name)

    def _abort_backend(self, backend: Any, *_: object, **__: object) -> None:
        self._end(self._native.abort_group, lambda followed: followed.backend_id == backend.uid)

    def _end(self, end: Callable[[int], None], is_meant: Callable[[_Followed], bool]) -> None:
        for group, followed in list(self._followed.items()):
            if followed and is_meant(followed):
                self._followed[group] = None
                end(group)

    def _before_new_group(self, *_: object, **__: object) -> None:
        self._pause()
        self._routes.forget()  # not every way to make a group says when it is done

    def _pause(self) -> None:
        self._pausing_threads.add(threading.get_ident())
        self._native.pause_counters(True)

    def _resume(self, _: object = None) -> None:
        self._pausing_threads.discard(threading.get_ident())
        if not self._pausing_threads:
            self._native.pause_counters(False)


def _communicator_of(call: CollectiveCall) -> tuple[int, int | None]:
    return call.group, call.peer if call.op in POINT_TO_POINT else None


def _setting(names: tuple[str, ...]) -> str | None:
    return next((os.environ[name].strip() for name in names if name in os.environ), None)


def _recorder_is_off() -> Unavailable:
    # Turning it on for the job is not ours to do: it changes what torch does at each call.
    advice = f"{_EVENTS_TELL} For the counters as well, set {_BUFFER_SIZES[0]}=2000."
    return Unavailable("torch's Flight Recorder is off, and its counters with it", advice)
