"""Looks at the job's tensors in ways that the job cannot notice."""

import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from rankscope._native import values
from rankscope.core.capture.events import CollectiveCall
from rankscope.core.model.collectives import Op
from rankscope_sanitizer.tap.extent import Extent

T = TypeVar("T")
_MOST_SECONDS_AT_EXIT = 2.0


def unseen(work: Callable[[], T]) -> T:
    """Runs our own operators past autograd, the job's modes and our checks."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.no_grad():
        return values.unobserved(work)


def local_part(tensor: Any) -> Any:
    """Of a DTensor, what this rank holds."""
    return getattr(tensor, "_local_tensor", tensor)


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
    return torch.cuda.current_stream(device) if device.type == "cuda" else None


def is_capturing(device: Any) -> bool:
    return bool(device.type == "cuda" and torch.cuda.is_current_stream_capturing())


class Download:
    """Brings numbers from a device's current stream to the host, and never waits for them."""

    def __init__(self, scalars: Sequence[Any]) -> None:
        stacked = torch.stack(list(scalars))
        self._event = None
        if stacked.is_cuda:
            self._host = torch.empty_like(stacked, device="cpu", pin_memory=True)
            self._host.copy_(stacked, non_blocking=True)
            self._event = torch.cuda.current_stream(stacked.device).record_event()
        else:
            self._host = stacked.cpu()

    def has_arrived(self, *, at_exit: bool = False) -> bool:
        if self._event and torch.cuda.is_current_stream_capturing():
            return False  # a query would make the job's capture fail
        # Even at exit it only polls: the device may hang.
        deadline = time.monotonic() + (_MOST_SECONDS_AT_EXIT if at_exit else 0)
        while self._event and not self._event.query():
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.001)
        return True

    def numbers(self) -> list[Any]:
        return list(self._host.tolist())
