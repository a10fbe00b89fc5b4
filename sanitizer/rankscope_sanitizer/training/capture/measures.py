"""Norms and hashes of tensors, wherever they lie. Use these inside `unseen`."""

import collections
import math
import struct
import zlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from rankscope._native import values
from rankscope_sanitizer.tap.device_hash import device_hash, folded
from rankscope_sanitizer.tap.tensors import Download, is_capturing

UNKNOWN = (-1.0, 0)
_SAMPLED = 512  # as in native/values/norms.cpp


def is_readable_on_device(tensor: Any) -> bool:
    return (
        not tensor.is_cpu and bool(values.extent(tensor._cdata)) and not is_capturing(tensor.device)
    )


def combined_hash(hashes: Iterable[int]) -> int:
    numbers = list(hashes)
    return zlib.crc32(struct.pack(f"{len(numbers)}I", *numbers))


def combined_norm(norms: Iterable[float]) -> float:
    known = [norm for norm in norms if norm != -1]
    return math.hypot(*known) if known else -1.0


class Norms:
    """On a device, a hash is that of the norm unless it is to be `exact`, which costs more."""

    def __init__(self, tensors: Sequence[Any], *, exact: bool = False) -> None:
        measured = values.norms_and_checksums([tensor._cdata for tensor in tensors])
        self._pairs = [pair or UNKNOWN for pair in measured]
        self.downloads: list[Download] = []
        self._awaited: list[tuple[list[int], Download, Download | None]] = []
        alike = collections.defaultdict(list)
        for index, tensor in enumerate(tensors):
            if measured[index] is None and is_readable_on_device(tensor):
                alike[tensor.device, tensor.dtype].append(index)
        for indices in alike.values():
            self._measure_on_device(indices, [tensors[index] for index in indices], exact)

    def pairs(self) -> list[tuple[float, int]]:
        """Each tensor's norm and hash, once the downloads have arrived."""
        for indices, norms, hashes in self._awaited:
            totals = hashes.numbers() if hashes else None
            for position, norm in enumerate(norms.numbers()):
                digest = folded(totals[position]) if totals else zlib.crc32(struct.pack("d", norm))
                self._pairs[indices[position]] = norm, digest
        self._awaited.clear()
        return self._pairs

    def _measure_on_device(self, indices: list[int], tensors: list[Any], exact: bool) -> None:
        first = tensors[0]
        hashes = Download([device_hash(tensor) for tensor in tensors]) if exact else None
        if first.dtype in (torch.float16, torch.bfloat16):
            norms = torch._foreach_norm(tensors, 2, dtype=torch.float32)
        elif first.is_complex() or first.dtype in (torch.float32, torch.float64):
            norms = torch._foreach_norm(tensors, 2)
        else:
            norms = torch._foreach_norm([tensor.float() for tensor in tensors], 2)
        download = Download(norms)
        self._awaited.append((indices, download, hashes))
        self.downloads += [download, hashes] if hashes else [download]


class Scalar:
    """The value of a tensor with one element."""

    def __init__(self, tensor: Any) -> None:
        self.downloads: list[Download] = []
        self._value: float | None = None
        if tensor.numel() != 1 or tensor.is_complex():
            return
        if is_readable_on_device(tensor):
            self.downloads.append(Download([tensor.reshape(())]))
        elif tensor.is_cpu and values.extent(tensor._cdata):
            self._value = float(tensor.item())

    def value(self) -> float | None:
        return float(self.downloads[0].numbers()[0]) if self.downloads else self._value


class Weight(NamedTuple):
    sample: values.WeightSample
    tensor: Any
    gradient: Any


class Updates:
    """How far weights have moved since they were last sampled, and which share of them."""

    def __init__(self, weights: Sequence[Weight]) -> None:
        self._pairs = [(-1.0, -1.0)] * len(weights)
        self._awaited: list[tuple[list[tuple[int, values.WeightSample, int]], list[int]]] = []
        self.downloads: list[Download] = []
        on_device = collections.defaultdict(list)
        for index, (sample, tensor, gradient) in enumerate(weights):
            if update := sample.retake(tensor._cdata, 0 if gradient is None else gradient._cdata):
                self._pairs[index] = update
            elif tensor.is_floating_point() and is_readable_on_device(tensor):
                on_device[tensor.device, tensor.dtype].append(index)
        for indices in on_device.values():
            pieces = [piece for index in indices for piece in _samples_of(weights[index])]
            self.downloads.append(Download(torch.cat(pieces)))
            sampled = [
                (index, weights[index].sample, weights[index].tensor.numel()) for index in indices
            ]
            self._awaited.append((sampled, [piece.shape[0] for piece in pieces]))

    def pairs(self) -> list[tuple[float, float]]:
        """Call it once the downloads have arrived, and in the order of the steps."""
        for download, (sampled, sizes) in zip(self.downloads, self._awaited, strict=False):
            pieces = download.tensor.split(sizes)
            for position, (index, sample, elements) in enumerate(sampled):
                weight, gradient = pieces[2 * position : 2 * position + 2]
                norm, moved = sample.retake(weight._cdata, gradient._cdata) or (-1.0, -1.0)
                if norm != -1:
                    self._pairs[index] = norm * math.sqrt(elements / weight.numel()), moved
        self._awaited.clear()
        return self._pairs


def _samples_of(weight: Weight) -> tuple[Any, Any]:
    """The gradient's is empty unless its elements lie like the weight's."""
    _, tensor, gradient = weight
    span = tensor.numel() if tensor.untyped_storage().nbytes() >= tensor.nbytes else 1
    count = min(span, _SAMPLED)
    spacing = (span // count - 1) | 1  # odd, so that it does not stay in one column
    sample = tensor.as_strided((count,), (spacing,))
    is_alike = gradient is not None and _layout(gradient) == _layout(tensor)
    if is_alike and is_readable_on_device(gradient):
        return sample, gradient.as_strided((count,), (spacing,))
    return sample, sample[:0]


def _layout(tensor: Any) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device
