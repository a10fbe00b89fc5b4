"""Writes each distinct set of arguments to the dump once, so that a collective holds only an id."""

import itertools
import json
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from rankscope.core.capture.source import Unavailable
from rankscope.core.capture.torch_support import require_native_hooks
from rankscope_flight_recorder.capture.c10d.operators import REDUCE_OPS, Operator

if TYPE_CHECKING:
    from rankscope._native.capture import Ring


_DTYPE_AND_SHAPE = attrgetter("dtype", "shape")


class CallWriter:
    def __init__(self, ring: "Ring") -> None:
        self._ring = ring
        self._ids: dict[object, int] = {}
        self._recent = ring.capacity // 2
        self._reduce_op_in = _reduce_op_reader()

    def id_of(
        self, operator: Operator, args: tuple[Any, ...], inputs: list[Any], outputs: list[Any]
    ) -> int:
        key = (
            (_DTYPE_AND_SHAPE(inputs[0]),)
            if len(inputs) == 1
            else tuple(map(_DTYPE_AND_SHAPE, inputs)),
            None if operator.in_place else tuple(map(_DTYPE_AND_SHAPE, outputs)),
            None if operator.reduce_op is None else self._reduce_op_in(args[operator.reduce_op]),
            () if operator.input_splits is None else tuple(args[operator.input_splits]),
            () if operator.output_splits is None else tuple(args[operator.output_splits]),
        )
        call = self._ids.get(key)
        # Shapes that keep changing wrap the ring, so an id is reused only while it is recent.
        if call and self._ring.head - call <= self._recent:
            return call
        return self._write(key)

    def _write(self, key: tuple[Any, ...]) -> int:
        inputs, outputs, number, *splits = key
        outputs = inputs if outputs is None else outputs
        reduce_op = "" if number is None else dict(enumerate(REDUCE_OPS)).get(number, str(number))
        fields = [_run_lengths(inputs), _run_lengths(outputs), reduce_op, *splits]
        call = self._ring.push_text(json.dumps(fields, separators=(",", ":")))
        if len(self._ids) > self._recent:
            self._ids.clear()
        self._ids[key] = call
        return call


def _reduce_op_reader() -> Callable[[Any], int | None]:
    from rankscope._native import capture

    try:
        require_native_hooks()
    except Unavailable:
        return _ask_for_reduce_op
    return capture.reduce_op_in


def _ask_for_reduce_op(boxed: Any) -> int | None:
    try:
        number: int = boxed._get_method("op")()
    except (AttributeError, RuntimeError):  # an older torch does not tell
        return None
    return number


def _run_lengths(tensors: Sequence[tuple[Any, Any]]) -> list[object]:
    return [
        [str(dtype).removeprefix("torch."), list(shape), len(list(repeats))]
        for (dtype, shape), repeats in itertools.groupby(tensors)
    ]
