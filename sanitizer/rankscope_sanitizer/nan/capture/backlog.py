"""Measures tensors on their device, and runs what depends on that once the numbers are back.

The host never waits for the device, so the verdict on an operator may come a step late.
"""

import collections
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from rankscope._native import values
from rankscope.core.capture.torch_graphs import is_capturing
from rankscope_sanitizer.nan.capture.measuring import Measure, measure_for
from rankscope_sanitizer.nan.capture.readout import Readout, stream_of
from rankscope_sanitizer.nan.capture.tracker import Reading
from rankscope_sanitizer.nan.records import Value
from rankscope_sanitizer.tap.tensors import unseen

_BATCH = 2048


class _Lane(NamedTuple):
    """What was measured on one stream."""

    readout: Readout
    readings: list[tuple[Reading, Measure, slice]]


class _Batch(NamedTuple):
    lanes: list[_Lane]
    actions: list[Callable[[], object]]


class Backlog:
    def __init__(self, note_gap: Callable[[str], object]) -> None:
        self._note_gap = note_gap
        self._lock = threading.RLock()
        self._measured: dict[tuple[Any, Any], _Lane] = {}
        self._actions: list[Callable[[], object]] = []
        self._batches: collections.deque[_Batch] = collections.deque()

    def read(self, storage: int, tensor: int, value: int) -> Reading:
        """`tensor` is the address of a TensorImpl that is alive."""
        reading = Reading(storage, value)
        if value == Value.UNMEASURED:
            unseen(lambda: self._measure(reading, tensor))
        return reading

    def then(self, action: Callable[[], object]) -> None:
        """Actions run in order, each after all that was read before it has its value."""
        with self._lock:
            if not (self._measured or self._actions or self._batches):
                action()
                return
            self._actions.append(action)
            if len(self._actions) >= _BATCH:
                self.advance()

    def advance(self, *, at_exit: bool = False) -> None:
        with self._lock:
            is_capturing_now = any(_is_capturing(device) for device, _ in self._measured)
            if (self._actions or self._batches) and not is_capturing_now:
                unseen(lambda: self._advance(at_exit))

    def _measure(self, reading: Reading, address: int) -> None:
        tensor = torch._C._wrap_tensor_impl(values.capsule(address))
        device, measure = tensor.device, measure_for(tensor.dtype)
        reading.value = Value.FINITE
        if _is_capturing(device):  # our kernels would become part of the job's graph
            self._note_gap("the nan check does not see into CUDA graphs")
        elif measure is None:
            self._note_gap(f"the nan check cannot read tensors of {tensor.dtype}")
        else:
            scalars, stream = measure.reduce(tensor), stream_of(device)
            with self._lock:
                if (device, stream) not in self._measured:
                    self._measured[device, stream] = _Lane(Readout(device, stream), [])
                lane = self._measured[device, stream]
                lane.readings.append((reading, measure, lane.readout.add(scalars)))

    def _advance(self, at_exit: bool) -> None:
        if self._actions:
            for lane in self._measured.values():
                lane.readout.close()
            self._batches.append(_Batch(list(self._measured.values()), self._actions))
            self._measured, self._actions = {}, []
        while self._batches:
            batch = self._batches[0]
            if not all(lane.readout.has_arrived(at_exit=at_exit) for lane in batch.lanes):
                return
            self._batches.popleft()
            for lane in batch.lanes:
                numbers = lane.readout.numbers()
                for reading, measure, slots in lane.readings:
                    reading.value = measure.judge(numbers[slots])
            for action in batch.actions:
                action()


def _is_capturing(device: Any) -> bool:
    return is_capturing(getattr(torch, device.type, None))
