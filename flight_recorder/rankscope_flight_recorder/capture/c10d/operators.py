"""The c10d dispatcher operators. Every backend and caller, Python or C++, goes through them."""

from dataclasses import dataclass
from typing import Any

from rankscope.core.model.collectives import Op

# Operator: its kind, the argument that it reads, and the argument that it writes.
_OPERATORS = {
    "allreduce_": (Op.ALL_REDUCE, 0, 0),
    "allreduce_coalesced_": (Op.ALL_REDUCE, 0, 0),
    "broadcast_": (Op.BROADCAST, 0, 0),
    "reduce_": (Op.REDUCE, 0, 0),
    "allgather_": (Op.ALL_GATHER, 1, 0),
    "_allgather_base_": (Op.ALL_GATHER, 1, 0),
    "allgather_coalesced_": (Op.ALL_GATHER, 1, 0),
    "allgather_into_tensor_coalesced_": (Op.ALL_GATHER, 1, 0),
    "gather_": (Op.GATHER, 1, 0),
    "gather_into_tensor_": (Op.GATHER, 1, 0),
    "scatter_": (Op.SCATTER, 1, 0),
    "reduce_scatter_": (Op.REDUCE_SCATTER, 1, 0),
    "_reduce_scatter_base_": (Op.REDUCE_SCATTER, 1, 0),
    "reduce_scatter_tensor_coalesced_": (Op.REDUCE_SCATTER, 1, 0),
    "alltoall_": (Op.ALL_TO_ALL, 1, 0),
    "alltoall_base_": (Op.ALL_TO_ALL, 1, 0),
    "barrier": (Op.BARRIER, None, None),
    "monitored_barrier_": (Op.MONITORED_BARRIER, None, None),
    "send": (Op.SEND, 0, None),
    "recv_": (Op.RECV, None, 0),
    "recv_any_source_": (Op.RECV, None, 0),
}

REDUCE_OPS = ("sum", "avg", "product", "min", "max", "band", "bor", "bxor", "premul_sum")

_TENSOR_TYPES = ("Tensor", "List[Tensor]", "List[List[Tensor]]")
_TYPES = {
    "process_group": "__torch__.torch.classes.c10d.ProcessGroup",
    "reduce_op": "__torch__.torch.classes.c10d.ReduceOp",
    **dict.fromkeys(("root_rank", "dst", "src", "tag"), "int"),
    **dict.fromkeys(("input_split_sizes", "output_split_sizes"), "List[int]"),
}


@dataclass(frozen=True, slots=True)
class Operator:
    """Positions in the operator's arguments, or None where it has no such argument."""

    name: str
    op: Op
    code: int
    """`op` as a plain integer, which crosses into C++ faster."""
    in_place: bool
    blocks: bool
    """It waits in the call itself, and returns no `Work`."""
    has_known_types: bool
    """Native code can read its arguments."""
    redispatch: Any
    argument_count: int
    reads: int | None
    writes: int | None
    process_group: int
    reduce_op: int | None
    peer: int | None
    tag: int | None
    input_splits: int | None
    output_splits: int | None
    async_op: int | None


def find_operators() -> tuple[list[Operator], list[str]]:
    """Those that this torch has, and the names of any collectives in it that we do not know."""
    import torch

    known, unknown = [], []
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, name = qualified.partition("::")
        if namespace != "c10d" or "." in name:
            continue
        overload = getattr(torch.ops.c10d, name).default
        if all(argument.name != "process_group" for argument in overload._schema.arguments):
            continue
        if name not in _OPERATORS:
            unknown.append(name)
        kind = _OPERATORS.get(name, (Op.UNKNOWN, None, None))
        known.append(describe_operator(overload, "process_group", *kind))
    return known, unknown


def describe_operator(
    overload: Any, group_argument: str, op: Op, reads: int | None, writes: int | None
) -> Operator:
    arguments = overload._schema.arguments
    at = {argument.name: index for index, argument in enumerate(arguments)}
    has_boxed_op = "reduce_op" in at and str(arguments[at["reduce_op"]].type) != "str"
    return Operator(
        name=overload._schema.name.partition("::")[2],
        op=op,
        code=int(op),
        in_place=reads == writes,
        blocks=op is Op.MONITORED_BARRIER,
        has_known_types=op is not Op.UNKNOWN and _has_known_types(arguments, reads, writes),
        # `redispatch` is a Python frame around this, which would show in every stack.
        redispatch=getattr(overload._handle, "redispatch_boxed", overload.redispatch),
        argument_count=len(arguments),
        reads=reads,
        writes=writes,
        process_group=at[group_argument],
        reduce_op=at["reduce_op"] if has_boxed_op else None,
        peer=next((at[key] for key in ("root_rank", "dst", "src") if key in at), None),
        tag=at.get("tag"),
        input_splits=at.get("input_split_sizes"),
        output_splits=at.get("output_split_sizes"),
        async_op=at.get("async_op"),
    )


def _has_known_types(arguments: list[Any], reads: int | None, writes: int | None) -> bool:
    types = {argument.name: str(argument.type) for argument in arguments}
    tensors = [arguments[position or 0].name for position in (0, reads, writes)]
    return all(types[name] in _TENSOR_TYPES for name in tensors) and all(
        types.get(name, expected) == expected for name, expected in _TYPES.items()
    )


def tensors_at(args: tuple[Any, ...], position: int | None) -> list[Any]:
    """The argument is a tensor, a list of them, or a list of such lists."""
    if position is None:
        return []
    value = args[position]
    if type(value) is not list:
        return [value]
    return [one for inner in value for one in inner] if value and type(value[0]) is list else value
