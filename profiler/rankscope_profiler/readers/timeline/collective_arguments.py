"""What a trace's names and arguments say about one collective."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, cast

from rankscope.core.inputs.file_names import MOST_RANKS
from rankscope.core.inputs.world_size import is_believable
from rankscope.core.model.collectives import Call, Op, TensorSpec
from rankscope.core.model.tables import UNKNOWN
from rankscope.core.model.torch_names import dtype_named, op_named

BACKEND_RANGE = re.compile(r"(nccl|gloo|xccl|mpi|ucc):(?!:)")
_PEER = re.compile(r"(?:->|<-)(\d{1,7})$", re.ASCII)


class StatedGroup(NamedTuple):
    """Traces name groups from 2024 on. Before that, all of this is empty."""

    name: str = ""
    members: tuple[int, ...] = ()
    description: str = ""


class Description(NamedTuple):
    op: Op
    call: Call
    group: StatedGroup
    peer: int


def stated_groups(distributed: Mapping[str, Any]) -> dict[str, StatedGroup]:
    """The groups in a trace's `distributedInfo`, by name."""
    groups = {}
    configs = distributed.get("pg_config")
    for config in configs if isinstance(configs, list) else ():
        if isinstance(config, dict) and "pg_name" in config:
            name = str(config["pg_name"])
            groups[name] = StatedGroup(
                name, _whole_numbers(config.get("ranks")), str(config.get("pg_desc", ""))
            )
    return groups


def describe(
    range_name: str, kernel_name: str, arguments: list[str], groups: Mapping[str, StatedGroup]
) -> Description:
    """Of `arguments`, which are JSON objects, the later ones win."""
    given: dict[str, Any] = {}
    for text in arguments:
        given |= _decoded(text) or {}
    # NCCL launches one kernel for a whole batch of calls, and names it after any of them.
    stated = op_named(range_name) or op_named(str(given.get("Collective name", "")))
    op = stated or op_named(kernel_name.partition("(")[0])
    group = _group(given, groups)
    return Description(op, _call(given), group, _peer(op, range_name, given, group))


def _peer(op: Op, range_name: str, given: Mapping[str, Any], group: StatedGroup) -> int:
    """A range's name counts within the group. In the arguments, torch has looked that rank up."""
    if op not in (Op.SEND, Op.RECV):
        return UNKNOWN
    named = _PEER.search(range_name)
    if named and int(named[1]) < len(group.members):
        return group.members[int(named[1])]
    stated = whole_number(given.get("Dst Rank" if op is Op.SEND else "Src Rank"), MOST_RANKS)
    return UNKNOWN if stated is None else stated


def _call(given: Mapping[str, Any]) -> Call:
    counts = _whole_numbers([given.get("In msg nelems"), given.get("Out msg nelems")])
    if counts:
        taken, returned = (TensorSpec(_dtype(given.get("dtype")), (count,)) for count in counts)
        return Call((taken,), (returned,))
    shapes, types = given.get("Input Dims"), given.get("Input type")
    if not isinstance(shapes, list) or not isinstance(types, list):
        return Call()
    pairs = zip(types, shapes, strict=False)
    tensors = [TensorSpec(_dtype(kind), _whole_numbers(shape)) for kind, shape in pairs]
    return Call(tuple(tensor for tensor in tensors if tensor.dtype))


def _dtype(name: object) -> str:
    plain = name.removeprefix("c10::").lower() if isinstance(name, str) else ""
    is_tensor = not plain.startswith(("scalar", "tensorlist", "genericlist"))
    return dtype_named(plain) if is_tensor else ""


def _group(given: Mapping[str, Any], groups: Mapping[str, StatedGroup]) -> StatedGroup:
    if given.get("Process Group Name") in (None, ""):
        return StatedGroup()
    name = str(given["Process Group Name"])
    if name in groups and groups[name].members:
        return groups[name]
    # A long list of ranks is cut short with "...", but evenly spaced ranks are also described.
    members = _whole_numbers(given.get("Process Group Ranks"))
    keys = ("Global rank start", "Global rank stride", "Group size")
    start, stride, size = _whole_numbers([given.get(key) for key in keys]) or (0, 0, 0)
    if not members and stride and start + stride * size <= MOST_RANKS and is_believable(size, 1):
        members = tuple(range(start, start + stride * size, stride))
    return StatedGroup(name, members, str(given.get("Process Group Description", "")))


def _whole_numbers(value: object) -> tuple[int, ...]:
    """Empty unless all of it is whole numbers. Traces often write a list as a string."""
    items = _decoded(value) if isinstance(value, str) else value
    if not isinstance(items, list):
        return ()
    numbers = tuple(map(whole_number, items))
    return () if None in numbers else cast(tuple[int, ...], numbers)


def whole_number(value: object, most: int = 1 << 62) -> int | None:
    """Tools that rewrite a trace may turn 8 into 8.0 or "8"."""
    number = _decoded(value) if isinstance(value, str) else value
    return int(number) if isinstance(number, int | float) and 0 <= number <= most else None


def _decoded(text: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return None
