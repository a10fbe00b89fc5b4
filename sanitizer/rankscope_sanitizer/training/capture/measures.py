"""Norms and hashes of tensors, wherever they lie. Use these inside `unseen`."""

import collections
import math
import struct
import zlib
from collections.abc import Sequence
from typing import Any

import torch

from rankscope._native import values
from rankscope_sanitizer.tap.device_hash import device_hash, folded
from rankscope_sanitizer.tap.tensors import Download, is_capturing, plain_part

UNKNOWN = (-1.0, 0)
_SAMPLED = 512  # as in native/values/norms.cpp


def is_readable_on_device(tensor: Any) -> bool:
    return (
        not tensor.is_cpu and bool(values.extent(tensor._cdata)) and not is_capturing(tensor.device)
    )


def combined_hash(hashes: Sequence[int]) -> int:
    return zlib.crc32(struct.pack(f"{len(hashes)}I", *hashes))


def combined_norm(norms: Sequence[float]) -> float:
    known = [norm for norm in norms if norm != -1] if -1 in norms else norms
    return math.hypot(*known) if known else -1.0


class Norms:
    """On a device, a hash is that of the norm unless it is to be `exact`, which costs more."""

    def __init__(self, tensors: dict[int, Any], *, exact: bool = False) -> None:
        measured = values.norms_and_checksums([tensor._cdata for tensor in tensors.values()])
        self.pairs: dict[int, tuple[float, int]] = dict(zip(tensors, measured, strict=True))
        """Each tensor's norm and hash. Those from a device are filled in by `collect`."""
        self.downloads: list[Download] = []
        self._awaited: list[tuple[list[int], Download, Download | None]] = []
        if UNKNOWN in measured:
            self._measure_others(tensors, exact)

    def collect(self) -> dict[int, tuple[float, int]]:
        """Call it once the downloads have arrived."""
        while self._awaited:
            keys, norms, hashes = self._awaited.pop()
            totals = hashes.numbers() if hashes else None
            for position, norm in enumerate(norms.numbers()):
                digest = folded(totals[position]) if totals else zlib.crc32(struct.pack("d", norm))
                self.pairs[keys[position]] = norm, digest
        return self.pairs

    def _measure_others(self, tensors: dict[int, Any], exact: bool) -> None:
        alike: dict[object, dict[int, Any]] = collections.defaultdict(dict)
        for key, tensor in tensors.items():
            if self.pairs[key] == UNKNOWN:
                plain = plain_part(tensor)
                if is_readable_on_device(plain):
                    alike[plain.device, plain.dtype][key] = plain
                else:
                    self.pairs[key] = values.norms_and_checksums([plain._cdata])[0]
        for group in alike.values():
            self._measure_on_device(list(group), list(group.values()), exact)

    def _measure_on_device(self, keys: list[int], tensors: list[Any], exact: bool) -> None:
        first = tensors[0]
        hashes = Download([device_hash(tensor) for tensor in tensors]) if exact else None
        if first.dtype in (torch.float16, torch.bfloat16):
            norms = torch._foreach_norm(tensors, 2, dtype=torch.float32)
        elif first.is_complex() or first.dtype in (torch.float32, torch.float64):
            norms = torch._foreach_norm(tensors, 2)
        else:
            norms = torch._foreach_norm([tensor.float() for tensor in tensors], 2)
        download = Download(norms)
        self._awaited.append((keys, download, hashes))
        self.downloads += [download, hashes] if hashes else [download]


class Scalar:
    """The value of a tensor with one element."""

    def __init__(self, tensor: Any) -> None:
        self.downloads: list[Download] = []
        self._value: float | None = None
        if tensor.numel() != 1 or tensor.is_complex():
            return
        if type(tensor) is torch.Tensor and tensor.is_cpu:
            self._value = float(tensor.item())
        elif is_readable_on_device(tensor):
            self.downloads.append(Download([tensor.reshape(())]))

    def value(self) -> float | None:
        return float(self.downloads[0].numbers()[0]) if self.downloads else self._value


class Updates:
    """How far weights have moved since they were last sampled, and which share of them."""

    def __init__(self, weights: dict[int, Any], samples: dict[int, values.WeightSample]) -> None:
        self._samples = samples
        self._pairs: dict[int, tuple[float, float]] = {}
        self._awaited: list[tuple[Download, dict[int, int], list[int]]] = []
        self.downloads: list[Download] = []
        on_device: dict[object, dict[int, tuple[Any, Any]]] = collections.defaultdict(dict)
        for slot, weight in weights.items():
            gradient = weight.grad if weight.is_leaf else None
            if type(weight) is not torch.nn.Parameter:
                weight, gradient = plain_part(weight), plain_part(gradient)
            update = samples[slot].retake(weight._cdata, 0 if gradient is None else gradient._cdata)
            self._pairs[slot] = update or (-1.0, -1.0)
            if not update and weight.is_floating_point() and is_readable_on_device(weight):
                on_device[weight.device, weight.dtype][slot] = weight, gradient
        for group in on_device.values():
            pieces = [piece for pair in group.values() for piece in _samples_of(*pair)]
            self.downloads.append(download := Download(torch.cat(pieces)))
            elements = {slot: weight.numel() for slot, (weight, _) in group.items()}
            self._awaited.append((download, elements, [piece.shape[0] for piece in pieces]))

    def collect(self) -> dict[int, tuple[float, float]]:
        """Call it once the downloads have arrived, and in the order of the steps."""
        while self._awaited:
            download, elements, sizes = self._awaited.pop()
            pieces = download.tensor.split(sizes)
            for slot, weight, gradient in zip(elements, pieces[::2], pieces[1::2], strict=True):
                update = self._samples[slot].retake(weight._cdata, gradient._cdata)
                if update and update[0] != -1:
                    scale = math.sqrt(elements[slot] / weight.numel())
                    self._pairs[slot] = update[0] * scale, update[1]
        return self._pairs


def _samples_of(weight: Any, gradient: Any) -> tuple[Any, Any]:
    """The gradient's is empty unless its elements lie like the weight's."""
    span = weight.numel() if weight.untyped_storage().nbytes() >= weight.nbytes else 1
    count = min(span, _SAMPLED)
    spacing = (span // count - 1) | 1  # odd, so that it does not stay in one column
    sample = weight.as_strided((count,), (spacing,))
    is_readable = gradient is not None and is_readable_on_device(gradient)
    if is_readable and _layout(gradient) == _layout(weight):
        return sample, gradient.as_strided((count,), (spacing,))
    return sample, sample[:0]


def _layout(tensor: Any) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device
