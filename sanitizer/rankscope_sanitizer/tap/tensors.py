"""Looks at the job's tensors in ways that the job cannot notice."""

import collections
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from rankscope._native import values
from rankscope.core.capture.events import CollectiveCall
from rankscope.core.capture.source import Source
from rankscope.core.model.collectives import Op
from rankscope_sanitizer.tap.extent import Extent

T = TypeVar("T")
_MOST_SECONDS_AT_EXIT = 2.0


def unseen(work: Callable[[], T]) -> T:
    """Runs our own operators past autograd, the job's modes and our checks."""
    had_gradients = torch.is_grad_enabled()
    try:
        if had_gradients:
            torch._C._set_grad_enabled(False)  # `no_grad` would look like an evaluation's start
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            return values.unobserved(work)
    finally:
        if had_gradients:
            torch._C._set_grad_enabled(True)


def unseen_hook(source: Source, hook: Callable[..., T]) -> Callable[..., T | None]:
    """A guarded hook that runs `unseen`."""
    return source.guard(lambda *args, **kwargs: unseen(functools.partial(hook, *args, **kwargs)))


def local_part(tensor: Any) -> Any:
    """Of a DTensor, what this rank holds."""
    return getattr(tensor, "_local_tensor", tensor)


def plain_part(tensor: Any) -> Any:
    """The local part of a DTensor, or the values of a sparse tensor."""
    return tensor._values() if getattr(tensor, "is_sparse", False) else local_part(tensor)


def address_of(tensor: Any) -> int:
    """Of its TensorImpl, which is how the native side takes a tensor."""
    with torch._C.DisableTorchFunction():
        address: int = tensor._cdata
    return address


def extent_of(tensor: Any) -> Extent | None:
    """None if it has no elements, or none of its own."""
    found = values.extent(address_of(tensor))
    return Extent._make(found) if found else None


def pin_identity(tensor: Any) -> Any:
    """While this is held, no other storage gets the address of this one. Its memory is not kept."""
    with torch._C.DisableTorchFunction():
        return StorageWeakRef(tensor.untyped_storage())


def own_rank(call: CollectiveCall) -> int:
    return call.members[call.process_group.rank()] if call.members else -1


def sent_and_received(call: CollectiveCall) -> tuple[Sequence[Any], Sequence[Any]]:
    """The tensors that this rank's part of a collective reads, and those that it writes."""
    if call.op not in (Op.BROADCAST, Op.REDUCE):
        return call.inputs, call.outputs
    if not call.members:  # so the root is not known
        return (), ()
    is_root = call.peer == own_rank(call)
    if call.op is Op.REDUCE:
        return call.inputs, call.outputs if is_root else ()
    return (call.inputs, ()) if is_root else ((), call.outputs)


def lane_of(call: CollectiveCall) -> str:
    """A name, the same on all its members, for the group of a collective."""
    return f"{call.process_group.group_name}@{call.members[0] if call.members else ''}"


def current_stream(device: Any) -> Any:
    return None if device.type == "cpu" else torch.get_device_module(device).current_stream(device)


def is_capturing(device: Any) -> bool:
    return bool(device.type == "cuda" and torch.cuda.is_current_stream_capturing())


@functools.cache
def _can_pin(device_type: str) -> bool:
    try:
        torch.empty(1, device="cpu", pin_memory=True)
    except RuntimeError:
        return False
    return True


class Download:
    """Brings numbers from a device's current stream to the host, and never waits for them."""

    def __init__(self, numbers: Any) -> None:
        """`numbers` is a tensor that nobody writes to any more, or some scalar ones."""
        self.tensor = numbers if torch.is_tensor(numbers) else torch.stack(list(numbers))
        self._device = device = self.tensor.device
        self._event = None
        if device.type != "cpu":
            host = torch.empty_like(self.tensor, device="cpu", pin_memory=_can_pin(device.type))
            self.tensor = host.copy_(self.tensor, non_blocking=True)
            self._event = current_stream(device).record_event()

    def has_arrived(self, *, at_exit: bool = False) -> bool:
        if self._event and is_capturing(self._device):
            return False  # a query would make the job's capture fail
        # Even at exit it only polls: the device may hang.
        deadline = time.monotonic() + (_MOST_SECONDS_AT_EXIT if at_exit else 0)
        while self._event and not self._event.query():
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.001)
        self._event = None
        return True

    def numbers(self) -> list[Any]:
        return list(self.tensor.tolist())


class Arrivals:
    """Runs actions in order, each once its downloads are on the host."""

    def __init__(self) -> None:
        self._waiting: collections.deque[tuple[Sequence[Download], Callable[[], object]]]
        self._waiting = collections.deque()

    def add(
        self, downloads: Sequence[Download], action: Callable[[], object], hold_back: int = 0
    ) -> None:
        self._waiting.append((downloads, action))
        self.advance(hold_back=hold_back)

    def advance(self, *, at_exit: bool = False, hold_back: int = 0) -> None:
        while len(self._waiting) > hold_back:
            downloads, action = self._waiting[0]
            if not all(download.has_arrived(at_exit=at_exit) for download in downloads):
                return
            self._waiting.popleft()
            action()
