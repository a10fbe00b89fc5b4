"""Keeps sums of the collectives that the ring overwrites, so that an early mismatch still shows."""

import json
import math
from typing import TYPE_CHECKING

from rankscope.core.capture.source import Source, Unavailable
from rankscope.core.model.collectives import Op
from rankscope_flight_recorder.capture.c10d.groups import Groups

if TYPE_CHECKING:
    from rankscope._native.digests import Digests
    from rankscope.core.capture.session import Session

_ROOTED = (Op.BROADCAST, Op.REDUCE, Op.GATHER, Op.SCATTER)
_EQUAL_IN_SIZE = (Op.ALL_REDUCE, Op.BROADCAST, Op.REDUCE, Op.ALL_GATHER, Op.REDUCE_SCATTER)


class CollectiveDigests(Source):
    name = "digests"
    description = "sums of all collectives so far, by which a mismatch outlives the ring"

    def start(self) -> None:
        if "collectives" not in self.session.sources:
            raise Unavailable("the collectives source is off", expected=True)
        self.subscribe(self.session.collectives_counted, self.session.kept(_digests).catch_up)


def _digests(session: "Session") -> "Digests":
    from rankscope._native import digests

    return digests.Digests.create(session.kept(Groups).log, describe)


def describe(code: int, peer: int, call: bytes) -> str:
    """Only what is certain to be equal on all ranks. Empty if that is no longer known."""
    op = Op(code)
    root = f" with root {peer}" if op in _ROOTED else ""
    if op not in _EQUAL_IN_SIZE:
        return op.label + root
    if not call:
        return ""
    inputs, outputs, reduce_op, *_ = json.loads(call)
    tensors = outputs if op is Op.ALL_GATHER else inputs or outputs
    elements = sum(math.prod(shape) * repeats for _, shape, repeats in tensors)
    # A rank with nothing to send may pass an empty tensor of any type.
    dtypes = sorted({dtype for dtype, shape, _ in tensors if math.prod(shape)})
    operation = f"{op.label} ({reduce_op})" if reduce_op else op.label
    return f"{operation} on {'+'.join(dtypes)}[{elements}]{root}"
