"""Checksums of tensors. Those on a device are summed there, and arrive without anybody waiting."""

import collections
from collections.abc import Callable
from typing import Any

import torch

from rankscope._native import values
from rankscope_sanitizer.tap.tensors import Download, address_of, extent_of, is_capturing

_WORDS = {1: torch.uint8, 2: torch.int16}
_GRADIENT_SAMPLE = 1024


class Checksums:
    """The numbers of one check. Use it inside `unseen`."""

    def __init__(self, count: int) -> None:
        self.numbers = [0] * count
        self._on_device: dict[Any, list[tuple[int, bool, Any]]] = collections.defaultdict(list)
        self._downloads: list[tuple[Download, list[tuple[int, bool]]]] = []

    def add(self, slot: int, tensor: Any, *, is_gradient: bool = False) -> None:
        """A gradient is only sampled, and says nothing if the sample is all zeros."""
        number = values.checksum(address_of(tensor), is_gradient)
        if number is not None:
            self._set(slot, number, is_gradient)
        elif extent_of(tensor) and not is_capturing(tensor.device):
            self.add_on_device(slot, tensor, is_gradient)

    def add_on_device(self, slot: int, tensor: Any, is_gradient: bool) -> None:
        flat = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(-1)
        words = flat.contiguous().view(_WORDS.get(flat.element_size(), torch.int32))
        if is_gradient:
            words = words[:: max(1, len(words) // _GRADIENT_SAMPLE)]
        # Sums of integers wrap and do not depend on their order, so every device gives the same.
        # They stay in the words' own type, as a wider one would cost a copy of the tensor.
        rows = words[: len(words) // 61 * 61].view(-1, 61)
        lanes = torch.cat([rows.sum(0, dtype=words.dtype), words[rows.numel() :]]).long()
        weights = torch.arange(1, 2 * len(lanes), 2, device=lanes.device) * 0x9E3779B1
        self._on_device[tensor.device].append((slot, is_gradient, (lanes * weights).sum()))

    def send_home(self) -> None:
        for sums in self._on_device.values():
            slots = [(slot, is_gradient) for slot, is_gradient, _ in sums]
            self._downloads.append((Download([total for *_, total in sums]), slots))
        self._on_device.clear()

    def collect(self, *, at_exit: bool) -> bool:
        """Whether `numbers` is complete."""
        if not all(download.has_arrived(at_exit=at_exit) for download, _ in self._downloads):
            return False
        for download, slots in self._downloads:
            for (slot, is_gradient), total in zip(slots, download.numbers(), strict=True):
                self._set(slot, (total ^ total >> 32) & 0xFFFFFFFF, is_gradient)
        return True

    def _set(self, slot: int, number: int, is_gradient: bool) -> None:
        self.numbers[slot] = number if is_gradient else number or 1


class Arrivals:
    """Hands on complete checks, in order."""

    def __init__(self) -> None:
        self._waiting: collections.deque[tuple[Checksums, Callable[[list[int]], object]]]
        self._waiting = collections.deque()

    def add(self, sums: Checksums, write: Callable[[list[int]], object]) -> None:
        sums.send_home()
        self._waiting.append((sums, write))
        self.advance()

    def advance(self, *, at_exit: bool = False) -> None:
        while self._waiting and self._waiting[0][0].collect(at_exit=at_exit):
            sums, write = self._waiting.popleft()
            write(sums.numbers)
