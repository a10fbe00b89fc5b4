"""An exact hash of a tensor that is computed on its device. Use it inside `unseen`."""

import functools
from typing import Any

import torch

from rankscope_sanitizer.tap.tensors import current_stream

_WORDS = {1: torch.uint8, 2: torch.int16}
_WIDTH = 2048
"""At most its square of words are widened at once, which takes 32 MiB."""


def device_hash(tensor: Any) -> Any:
    """A scalar on the device, for `folded`.

    It is the sum of the words, each times an odd number of its own. Integers wrap, so the order in
    which a device adds them up does not matter.
    """
    words = _words_in_memory_order(tensor)
    weights = _weights_on(tensor.device).for_this_stream()
    if len(words) <= _WIDTH:
        return (words * weights[0, : len(words)]).sum()
    whole_rows = len(words) // _WIDTH
    rest = words[whole_rows * _WIDTH :]
    total = (rest * weights[0, : len(rest)]).sum()
    for rows in words[: whole_rows * _WIDTH].view(-1, _WIDTH).split(_WIDTH):
        row_sums = (rows * weights[0]).sum(1)
        total = total * 0x1E3779B97F4A7C15 + (row_sums * weights[1, : len(rows)]).sum()
    return total


def folded(total: int) -> int:
    return (total ^ total >> 32) & 0xFFFFFFFF


def _words_in_memory_order(tensor: Any) -> Any:
    """As on the host, a transposed or expanded view has the hash of its base."""
    if not tensor.is_contiguous():
        axes = sorted(zip(tensor.stride(), tensor.shape, strict=True), reverse=True)
        axes = [(stride, size) for stride, size in axes if stride]
        tensor = tensor.as_strided([size for _, size in axes], [stride for stride, _ in axes])
    flat = tensor.resolve_conj().resolve_neg().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(_WORDS.get(flat.element_size(), torch.int32))


class _Weights:
    def __init__(self, device: Any) -> None:
        numbers = torch.arange(1, 2 * _WIDTH + 1, dtype=torch.int64, device=device)
        for multiplier in (0x1E3779B97F4A7C15, 0x3F58476D1CE4E5B9, 0x14D049BB133111EB):
            numbers = numbers * multiplier
            numbers = numbers ^ (numbers >> 29)
        self._numbers = (numbers | 1).view(2, _WIDTH)
        stream = current_stream(device)
        self._computed = None if stream is None else stream.record_event()

    def for_this_stream(self) -> Any:
        if self._computed is not None and self._computed.query():
            self._computed = None
        if (computed := self._computed) is not None:
            current_stream(self._numbers.device).wait_event(computed)
        return self._numbers


_weights_on = functools.cache(_Weights)
