"""Checksums of tensors. Those on a device are summed there, and arrive without anybody waiting."""

import collections
from collections.abc import Callable
from typing import Any

import torch

from rankscope._native import values
from rankscope_sanitizer.tap.device_hash import folded
from rankscope_sanitizer.tap.tensors import Arrivals, Download, address_of, extent_of, is_capturing

_WORDS = {1: torch.uint8, 2: torch.int16}
_GRADIENT_SAMPLE = 1024


class Checksums:
    """The numbers of one check. Use it inside `unseen`."""

    def __init__(self, count: int) -> None:
        self.numbers = [0] * count
        self._on_device: dict[Any, list[tuple[int, bool, Any]]] = collections.defaultdict(list)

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

    def send_home(self, arrivals: Arrivals, write: Callable[[list[int]], object]) -> None:
        """`write` gets the numbers once they are complete."""
        slots, downloads = [], []
        for sums in self._on_device.values():
            slots += [(slot, is_gradient) for slot, is_gradient, _ in sums]
            downloads.append(Download([total for *_, total in sums]))
        self._on_device.clear()

        def complete() -> None:
            totals = [total for download in downloads for total in download.numbers()]
            for (slot, is_gradient), total in zip(slots, totals, strict=True):
                self._set(slot, folded(total), is_gradient)
            write(self.numbers)

        arrivals.add(downloads, complete)

    def _set(self, slot: int, number: int, is_gradient: bool) -> None:
        self.numbers[slot] = number if is_gradient else number or 1
