"""Measures where this torch keeps the methods that native/device/guard.h calls."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

from rankscope.core.capture.source import Unavailable

if TYPE_CHECKING:
    from rankscope._native.device import GuardSlots

_UNUSED_TYPE, _UNUSED_TYPE_NAME = 10, "vulkan"
_GET_STREAM = 5


@functools.cache
def guard_slots() -> "GuardSlots":
    """It uses torch's events on a device that is only a probe, so nothing real is touched."""
    import torch

    from rankscope._native import device

    probe = device.GuardProbe(_UNUSED_TYPE)

    def last_slot(use: Callable[[], object], answer: int) -> int:
        probe.answer(answer)
        use()
        return probe.slots_called()[-1]

    try:
        probe.answer(_UNUSED_TYPE)
        event = torch.Event(_UNUSED_TYPE_NAME, enable_timing=True)
        record = last_slot(event.record, _UNUSED_TYPE)
        if _GET_STREAM not in probe.slots_called():
            raise Unavailable("this torch's devices have an interface that we do not know")
        stream = torch.Stream(stream_id=0, device_index=0, device_type=_UNUSED_TYPE)
        query_stream = last_slot(stream.query, True)
        query_event = last_slot(event.query, True)
        elapsed_time = last_slot(lambda: event.elapsed_time(event), True)
    finally:
        probe.remove()
    return device.GuardSlots(_GET_STREAM, record, query_event, query_stream, elapsed_time)
