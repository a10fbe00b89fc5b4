"""Brings the numbers of one stream to the host, and never waits for them."""

import time
from collections.abc import Sequence
from typing import Any

import torch

from rankscope.core.capture.torch_graphs import is_capturing

_SLOTS = 1024
_MOST_SECONDS_AT_EXIT = 2.0
_WITH_PINNED_MEMORY = ("cuda", "xpu")


def stream_of(device: Any) -> Any:
    """The current one. None where work runs at once."""
    current_stream = getattr(getattr(torch, device.type, None), "current_stream", None)
    return current_stream(device) if current_stream and device.type != "cpu" else None


class Readout:
    """Each number leaves the device at once, so that nothing of ours stays in its memory.

    While torch.compile warms a graph up, every allocation comes from the graph's private pool, and
    one that outlives the warm-up is an error.
    """

    def __init__(self, device: Any, stream: Any) -> None:
        self._device, self._stream = device, stream
        self._buffers: list[Any] = []
        self._count = 0
        self._event: Any = None

    def add(self, scalars: Sequence[Any]) -> slice:
        """Where `numbers` will have them. The stream must be the current one."""
        for scalar in scalars:
            if self._count % _SLOTS == 0:
                self._buffers.append(self._new_buffer())
            slot = self._buffers[-1][self._count % _SLOTS]
            slot.copy_(scalar, non_blocking=self._stream is not None)
            self._count += 1
        return slice(self._count - len(scalars), self._count)

    def close(self) -> None:
        if self._stream is not None:
            self._event = self._stream.record_event()

    def has_arrived(self, *, at_exit: bool = False) -> bool:
        if self._event is None:
            return True
        if is_capturing(getattr(torch, self._device.type)):
            return False  # a query would make the job's capture fail
        # Even at exit it only polls: the device may hang.
        deadline = time.monotonic() + (_MOST_SECONDS_AT_EXIT if at_exit else 0)
        while not self._event.query():
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.001)
        return True

    def numbers(self) -> list[float]:
        return [number for buffer in self._buffers for number in buffer.tolist()]

    def _new_buffer(self) -> Any:
        is_pinned = self._device.type in _WITH_PINNED_MEMORY
        with torch.inference_mode(False):  # or it could not be written to outside that mode
            return torch.empty(_SLOTS, dtype=torch.float64, device="cpu", pin_memory=is_pinned)
