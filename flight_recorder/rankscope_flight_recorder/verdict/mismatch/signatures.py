"""What must be the same on all ranks of a collective. All else may legally differ."""

from collections.abc import Hashable

from rankscope.core.model.collectives import Call, Op, TensorSpec
from rankscope_flight_recorder.verdict.mismatch.divergence import Aspect

ROOTED = (Op.BROADCAST, Op.REDUCE, Op.GATHER, Op.SCATTER)
COMPARED = (Aspect.OPERATION, Aspect.DTYPE, Aspect.SIZE, Aspect.SHAPE, Aspect.REDUCE_OP)


def signature(op: Op, call: Call) -> tuple[Hashable, ...]:
    """A value for each of COMPARED, or None where there is nothing to compare."""
    if op is Op.UNKNOWN:
        return (None,) * len(COMPARED)
    if op in (Op.BARRIER, Op.MONITORED_BARRIER):
        return (op, *(None,) * (len(COMPARED) - 1))
    tensors = common_tensors(op, call)
    # A rank with nothing to send may pass an empty tensor of any type.
    typed = [
        tensor
        for tensor in tensors or (*call.inputs, *call.outputs)
        if tensor.dtype and tensor.elements
    ]
    dtype = frozenset(tensor.dtype for tensor in typed) or None
    size = sum(tensor.elements for tensor in tensors) if tensors else None
    contributed = call.inputs if op is Op.ALL_GATHER and len(set(call.outputs)) == 1 else tensors
    shape = _shape(contributed) if op is not Op.REDUCE_SCATTER else None
    return op, dtype, size, shape, call.reduce_op or None


def common_tensors(op: Op, call: Call) -> tuple[TensorSpec, ...]:
    """The side of a call that has the same size on every rank, even with uneven pieces."""
    if op is Op.ALL_TO_ALL:
        return ()
    if op in (Op.GATHER, Op.SCATTER):
        # Some inputs list a dummy tensor where a rank is not the root.
        piece = call.inputs if op is Op.GATHER else call.outputs
        return piece if len(piece) == 1 and piece[0].elements else ()
    return call.outputs if op in (Op.ALL_GATHER, Op.RECV) else call.inputs or call.outputs


def _shape(tensors: tuple[TensorSpec, ...]) -> Hashable:
    """A flat buffer fits any shape of its size, and so does a scalar a vector of tensor."""
    shapes = tuple(tuple(size for size in tensor.shape if size != 1) for tensor in tensors)
    return shapes if any(len(shape) > 1 for shape in shapes) else None
