"""Reduces a tensor to a number or two on its device, without a copy of it."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from rankscope_sanitizer.nan.records import Value


class Measure(NamedTuple):
    reduce: Callable[[Any], Sequence[Any]]
    """Gives tensors of one element."""
    judge: Callable[[Sequence[float]], int]
    """Gives the `Value` for their numbers."""


def measure_for(dtype: Any) -> Measure | None:
    return _MEASURES.get(str(dtype).removeprefix("torch."))


def _largest_magnitude(tensor: Any) -> Sequence[Any]:
    if tensor.is_complex():  # the magnitude of two finite parts may overflow
        tensor = torch.view_as_real(tensor.conj() if tensor.is_conj() else tensor)
    return (torch.linalg.vector_norm(tensor, math.inf),)


def _judge_magnitude(numbers: Sequence[float]) -> int:
    if math.isnan(numbers[0]):
        return Value.NAN
    return Value.INFINITE if math.isinf(numbers[0]) else Value.FINITE


# Few operators take 8-bit floats, and a wider copy could run the job out of memory.
def _signed_byte(first_non_finite: int, first_nan: int) -> Measure:
    def reduce(tensor: Any) -> Sequence[Any]:
        """The bits of the largest positive number, and of the largest negative one."""
        return tensor.view(torch.int8).amax(), tensor.view(torch.uint8).amax()

    def judge(numbers: Sequence[float]) -> int:
        largest = max(numbers[0], numbers[1] - 0x80)
        if largest >= first_nan:
            return Value.NAN
        return Value.INFINITE if largest >= first_non_finite else Value.FINITE

    return Measure(reduce, judge)


def _nan_at(extreme: int) -> Callable[[Sequence[float]], int]:
    return lambda numbers: Value.NAN if numbers[0] == extreme else Value.FINITE


_WIDE = Measure(_largest_magnitude, _judge_magnitude)
_NAN_IS_MINUS_ZERO = Measure(lambda tensor: (tensor.view(torch.int8).amin(),), _nan_at(-0x80))
_MEASURES = {
    **dict.fromkeys(("float16", "bfloat16", "float32", "float64"), _WIDE),
    **dict.fromkeys(("complex32", "complex64", "complex128"), _WIDE),
    "float8_e4m3fn": _signed_byte(0x7F, 0x7F),
    "float8_e5m2": _signed_byte(0x7C, 0x7D),
    "float8_e4m3fnuz": _NAN_IS_MINUS_ZERO,
    "float8_e5m2fnuz": _NAN_IS_MINUS_ZERO,
    "float8_e8m0fnu": Measure(lambda tensor: (tensor.view(torch.uint8).amax(),), _nan_at(0xFF)),
}
