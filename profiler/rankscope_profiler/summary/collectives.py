"""A rank's collectives by group, operation and size: waiting, transfer and bandwidth."""

import re
from dataclasses import dataclass

import numpy as np

from rankscope.core.model.collectives import Call, Op, TensorSpec
from rankscope.core.model.columns import grouped, lengths
from rankscope.core.model.run import Run
from rankscope.core.model.tables import UNKNOWN, Rows
from rankscope.core.timing.arrivals import arrivals
from rankscope.core.timing.matching import line_up
from rankscope_profiler.summary.activity import Activity

_BITS = re.compile(r"[a-z]+(\d{1,3})")
_SPREAD_OVER_RANKS = (Op.ALL_GATHER, Op.REDUCE_SCATTER, Op.ALL_TO_ALL, Op.GATHER, Op.SCATTER)
_MOST_BYTES = 1 << 50


@dataclass(frozen=True)
class CollectiveCost:
    """Collectives of one operation in one group, with sizes within a factor of two."""

    group: str
    op: str
    group_size: int | None
    ranks_seen: int
    """If these are fewer than the group's, the transfer may hide more waiting."""
    count: int
    mean_bytes: int | None
    total_ns: int | None
    waiting_ns: int | None
    transfer_ns: int | None
    clock_error_ns: int | None
    """The most by which clocks can have moved time between waiting and transfer."""
    bus_bytes_per_s: int | None


def collective_costs(activity: Activity) -> list[CollectiveCost]:
    """The costliest first."""
    run, rank = activity.run, activity.rank
    rows, split = rank.collectives, arrivals(run)[rank.number]
    kept = activity.steps.keeps(np.where(rows["issued"] == UNKNOWN, rows["start"], rows["issued"]))
    rows, split = rows.compress(kept), split.compress(kept)
    sizes = message_bytes(run, rows)
    costs = [
        _cost(run, rows.take(alike), split.take(alike), sizes[alike])
        for alike in grouped(rows["group"], rows["op"], np.frexp(sizes)[1])
    ]
    return sorted(costs, key=lambda cost: (-(cost.total_ns or 0), -cost.count, cost.group))


def op_name(op: int) -> str:
    return Op(op).name.lower()


def message_bytes(run: Run, rows: Rows) -> Rows:
    """The larger of each collective's input and output; 0 if the input does not tell."""
    calls, which = np.unique(rows["call"], return_inverse=True)
    sizes: Rows = np.array([_call_bytes(run.calls[call]) for call in calls.tolist()], np.int64)
    return sizes.take(which)


def _call_bytes(call: Call) -> int:
    sizes = (sum(map(_tensor_bytes, side)) for side in (call.inputs, call.outputs))
    return max(min(max(sizes), _MOST_BYTES), 0)


def _tensor_bytes(tensor: TensorSpec) -> int:
    bits = _BITS.match(tensor.dtype)
    return tensor.elements * (max(int(bits[1]) // 8, 1) if bits else tensor.dtype == "bool")


def _cost(run: Run, rows: Rows, split: Rows, sizes: Rows) -> CollectiveCost:
    index, op = int(rows["group"][0]), Op(rows["op"][0])
    group, times = run.groups[index], lengths(rows)
    is_listed = not group.members_inferred or len(group.members) == run.world_size
    size = len(group.members) if is_listed and group.members else None
    is_split, total = split["waiting"] != UNKNOWN, int(times.sum())
    waiting = int(split["waiting"][is_split].sum()) if is_split.any() else None
    measured = is_split if is_split.any() else times > 0
    transfer = int(times[measured].sum()) - (waiting or 0)
    moved = _bus_factor(op, size, run.calls[rows["call"][0]]) * float(
        sizes[measured].sum(dtype=float)
    )
    lined = line_up(run).get(index)
    return CollectiveCost(
        group=group.label,
        op=op_name(op),
        group_size=size,
        ranks_seen=len(lined.ranks) if lined else len(run.ranks.keys() & group.members) or 1,
        count=len(rows),
        mean_bytes=int(sizes.mean()) or None,
        total_ns=total or None,
        waiting_ns=waiting,
        transfer_ns=None if waiting is None else total - waiting,
        clock_error_ns=None if waiting is None else int(split["error"][is_split].sum()),
        bus_bytes_per_s=round(moved * 1e9 / transfer) if moved and transfer > 0 else None,
    )


def _bus_factor(op: Op, size: int | None, call: Call) -> float:
    """As nccl-tests defines it: the bytes on the busiest link, for each byte of the message."""
    if op in (Op.BROADCAST, Op.REDUCE, Op.SEND, Op.RECV):
        return 1
    if not size or op not in (Op.ALL_REDUCE, *_SPREAD_OVER_RANKS):
        return 0
    if op is Op.ALL_GATHER and not call.outputs:
        return size - 1  # the message is one rank's share
    return (size - 1) / size * (2 if op is Op.ALL_REDUCE else 1)
