"""Measures tensors on their device, and runs what depends on that once the numbers are back.

The host never waits for the device, so the verdict on an operator may come a step late.
"""

import collections
import math
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from rankscope._native import values
from rankscope_sanitizer.nan.capture.tracker import Reading
from rankscope_sanitizer.nan.records import Value
from rankscope_sanitizer.tap.tensors import Download, current_stream, is_capturing, unseen

_BATCH = 2048


class _Batch(NamedTuple):
    downloads: list[tuple[Download, list[Reading]]]
    actions: list[Callable[[], object]]


class Backlog:
    def __init__(self, on_capture: Callable[[], object]) -> None:
        self._on_capture = on_capture
        self._lock = threading.RLock()
        self._measured: dict[tuple[Any, Any], list[tuple[Reading, Any]]] = {}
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
            is_capturing_now = any(is_capturing(device) for device, _ in self._measured)
            if (self._actions or self._batches) and not is_capturing_now:
                unseen(lambda: self._advance(at_exit))

    def _measure(self, reading: Reading, address: int) -> None:
        tensor = torch._C._wrap_tensor_impl(values.capsule(address))
        if is_capturing(tensor.device):  # our kernels would become part of the job's graph
            reading.value = Value.FINITE
            self._on_capture()
            return
        wide = tensor.float() if tensor.element_size() == 1 else tensor
        largest = torch.linalg.vector_norm(wide, math.inf)
        with self._lock:
            lane = tensor.device, current_stream(tensor.device)
            self._measured.setdefault(lane, []).append((reading, largest))

    def _advance(self, at_exit: bool) -> None:
        if self._actions:
            downloads = [_download(lane, measured) for lane, measured in self._measured.items()]
            self._batches.append(_Batch(downloads, self._actions))
            self._measured, self._actions = {}, []
        while self._batches:
            batch = self._batches[0]
            if not all(download.has_arrived(at_exit=at_exit) for download, _ in batch.downloads):
                return
            self._batches.popleft()
            for download, readings in batch.downloads:
                for reading, largest in zip(readings, download.numbers(), strict=True):
                    reading.value = Value.NAN if math.isnan(largest) else int(math.isinf(largest))
            for action in batch.actions:
                action()


def _download(lane: Any, measured: list[tuple[Reading, Any]]) -> tuple[Download, list[Reading]]:
    readings, scalars = zip(*measured, strict=True)
    if lane[1] is None:
        return Download(scalars), list(readings)
    with torch.cuda.stream(lane[1]):
        return Download(scalars), list(readings)
