"""Keeps the order of CUDA streams up to date from torch's GPU trace, and checks launches by it."""

import ctypes
import functools
import gc
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from rankscope._native import values
from rankscope.core.capture.events import Signal
from rankscope.core.capture.source import Source, shield
from rankscope_sanitizer.race.capture.access import Actor, Race
from rankscope_sanitizer.race.capture.device_memory import DeviceMemory
from rankscope_sanitizer.race.capture.stream_order import Clock, StreamOrder
from rankscope_sanitizer.tap.extent import Extent
from rankscope_sanitizer.tap.hooks import add_attribute
from rankscope_sanitizer.tap.tensors import extent_of

_ORDERING = {
    "event_record": StreamOrder.record_event,
    "event_wait": StreamOrder.wait_event,
    "event_deletion": StreamOrder.forget_event,
    "event_synchronization": StreamOrder.synchronize_event,
    "stream_synchronization": StreamOrder.synchronize_stream,
    "device_synchronization": StreamOrder.synchronize_device,
}

_IMMUTABLE_TYPE = 1 << 8

Traced = tuple[str, tuple[int, ...]]
Touched = Sequence[tuple[Extent, bool]]


class Runtime:
    """The part of torch that needs a GPU."""

    @staticmethod
    def is_built() -> bool:
        # Not `is_available`, after which the job could no longer fork or choose its devices.
        return bool(torch.cuda._is_compiled())

    @staticmethod
    @functools.cache
    def trace() -> Signal[Traced]:
        """torch can neither turn its trace off nor drop a callback, so this is done once."""
        from torch.cuda import _gpu_trace

        signal: Signal[Traced] = Signal()
        for name in (*_ORDERING, "memory_allocation", "memory_deallocation"):
            register = getattr(_gpu_trace, f"register_callback_for_{name}")
            register(shield(lambda *handles, name=name: signal.emit((name, handles))))
        torch._C._activate_gpu_trace()
        return signal

    @staticmethod
    def current_stream(device: int | None = None) -> int:
        index = torch.cuda.current_device() if device is None else device
        return int(torch._C._cuda_getCurrentRawStream(index))

    @staticmethod
    def handle_of_stream(stream: Any) -> int | None:
        """As the trace names it. None for a stream of another kind of device."""
        if stream.device.type != "cuda":
            return None
        if not hasattr(stream, "cuda_stream"):  # a plain torch.Stream
            names = ("stream_id", "device_index", "device_type")
            stream = torch.cuda.Stream(**{name: getattr(stream, name) for name in names})
        return int(stream.cuda_stream)

    @staticmethod
    def is_capturing() -> bool:
        return bool(torch.cuda.is_current_stream_capturing())


class _Thread(threading.local):
    inside_operator: tuple[Traced, ...] = ()


class CudaStreams:
    def __init__(self, source: Source, runtime: Runtime) -> None:
        self._source = source
        self._runtime = runtime
        self._order = StreamOrder()
        self._memory = DeviceMemory(self._order)
        self._thread = _Thread()
        # A collection may free a tensor in the middle of an update. That is then applied after it.
        self._lock = threading.RLock()
        self._is_updating = False
        self._put_off: list[Traced] = []
        source.subscribe(runtime.trace(), self._traced)
        for event_class in (torch.cuda.Event, torch.Event):
            self._after(event_class, "query", self._event_queried)
        for stream_class in (torch.cuda.Stream, torch.Stream):
            self._after(stream_class, "query", self._stream_queried)
        self._after(torch.Tensor, "record_stream", self._stream_recorded)

    def launch(self, actor: Actor, touched: Touched) -> list[Race]:
        """An operator or a blocking collective has been put on the current stream."""
        earlier, self._thread.inside_operator = self._thread.inside_operator, ()
        actor.stream = self._runtime.current_stream(touched[0][0].device)
        races = self._launch(actor, touched)
        # A blocking copy waits for itself before we hear that it was launched.
        for traced in earlier:
            self._apply(traced)
        return races

    def launch_collective(
        self, actor: Actor, touched: Touched, lane: object
    ) -> tuple[list[Race], Clock]:
        """It runs on a stream of its backend. Waiting for it means waiting for the clock."""
        current = self._runtime.current_stream(touched[0][0].device)
        actor.stream = lane
        with self._lock:
            self._order.stream_waits(lane, self._order.clock_of(current))
            for extent, _ in touched:  # the backend holds its tensors until it is done
                self._memory.record_stream(extent.base, lane)
            return self._launch(actor, touched), self._order.clock_of(lane)

    def wait(self, clock: Clock, device: int | None) -> None:
        with self._lock:
            self._order.stream_waits(self._runtime.current_stream(device), clock)

    def _launch(self, actor: Actor, touched: Touched) -> list[Race]:
        if self._runtime.is_capturing():
            self._source.session.gap("the race check does not see into CUDA graphs")
            return []
        with self._lock:
            self._is_updating = True
            try:
                return self._memory.launch(actor, touched)
            finally:
                self._is_updating = False
                while self._put_off:
                    self._apply(self._put_off.pop(0))

    def _traced(self, traced: Traced) -> None:
        if traced[0] in _ORDERING and values.inside_operator():
            self._thread.inside_operator = (*self._thread.inside_operator[-15:], traced)
        self._apply(traced)

    def _apply(self, traced: Traced) -> None:
        name, handles = traced
        with self._lock:
            if self._is_updating:
                self._put_off.append(traced)
            elif name == "memory_allocation":
                self._memory.allocate(handles[0], self._runtime.current_stream())
            elif name == "memory_deallocation":
                self._memory.free(handles[0])
            else:
                ordering: Any = _ORDERING[name]
                ordering(self._order, *handles)

    def _event_queried(self, is_done: bool, event: Any) -> None:
        if is_done:
            handle = event.cuda_event if hasattr(event, "cuda_event") else event.event_id
            self._apply(("event_synchronization", (handle,)))

    def _stream_queried(self, is_done: bool, stream: Any) -> None:
        if is_done and (handle := self._runtime.handle_of_stream(stream)) is not None:
            self._apply(("stream_synchronization", (handle,)))

    def _stream_recorded(self, _: None, tensor: Any, stream: Any) -> None:
        extent, handle = extent_of(tensor), self._runtime.handle_of_stream(stream)
        if extent and handle is not None:
            with self._lock:
                self._memory.record_stream(extent.base, handle)

    def _after(self, owner: Any, name: str, listener: Callable[..., object]) -> None:
        """For what the trace leaves out."""
        original, guarded = getattr(owner, name), self._source.guard(listener)

        @functools.wraps(original)
        def method(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            if not torch.compiler.is_compiling():
                guarded(result, *args, *kwargs.values())
            return result

        if owner.__flags__ & _IMMUTABLE_TYPE:
            _replace_built_in(self._source, owner, name, method)
        else:
            add_attribute(self._source, owner, name, method)


def _replace_built_in(source: Source, owner: type, name: str, method: object) -> None:
    """torch.Event and torch.Stream refuse `setattr`, so this goes to the dict behind the class."""
    (attributes,) = gc.get_referents(vars(owner))
    original = attributes[name]

    def store(value: object) -> None:
        attributes[name] = value
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))  # drops cached look-ups

    store(method)
    source.on_stop(lambda: store(original))
