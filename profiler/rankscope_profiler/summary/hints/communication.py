"""Transfers during which a rank computes nothing."""

import numpy as np

from rankscope.core.model.collectives import Op
from rankscope.core.model.columns import lengths, sums
from rankscope.core.model.tables import UNKNOWN, Rows
from rankscope.core.timing.arrivals import arrivals
from rankscope.core.timing.intervals import Intervals
from rankscope_profiler.summary.activity import Activity
from rankscope_profiler.summary.collectives import message_bytes, op_name
from rankscope_profiler.summary.hints.loss import Loss, costliest_stack, sampled_steps

_WORTH = 0.1
_WORTH_ON_HOST = 0.2  # there the transfer takes cores from the computation that would hide it
_LARGE_ON_HOST = 1 << 20  # the time of a smaller one is mostly the scheduler's
_ADVICE = {
    Op.ALL_REDUCE: "Issue it with async_op=True and wait later. With DDP, try another "
    "bucket_cap_mb, no_sync() while accumulating, or a compression hook.",
    Op.ALL_GATHER: "Issue it earlier, with async_op=True. With FSDP, prefetch the next layer.",
}
_ANY_ADVICE = "Issue it earlier, with async_op=True, and compute something else before waiting."


def exposed_communication(activity: Activity) -> Loss | None:
    """Waiting for another rank is left out: no overlap would cure it."""
    run, rows = activity.run, activity.rank.collectives
    on_gpu = bool(activity.is_comm.any())
    if not on_gpu and not (len(activity.steps) and _is_large_on_host(activity).any()):
        return None
    window = sampled_steps(activity)
    waiting = arrivals(run)[activity.rank.number]["waiting"]
    waits = Intervals.union(rows["start"], rows["start"] + waiting)
    exposed = ((_holding_up(activity) if on_gpu else _blocked(activity)) - waits) & window.times
    # Only as much can be hidden as there is computation to hide it behind.
    cover = (
        activity.compute - activity.comm if on_gpu else ~Intervals.of(rows) - activity.data_loading
    )
    lost = min(exposed.total, (cover & window.times).total)
    if not (saving := window.saving(lost, _WORTH if on_gpu else _WORTH_ON_HOST)):
        return None
    evidence = [
        f"Collectives run for {window.amount(exposed.total)} with nothing computed beside them."
    ]
    title = "Communication is not overlapped"
    costs = exposed.within(rows["start"], rows["end"]) * (lengths(rows) > 0)
    if not costs.any():
        return Loss(
            "communication", title, saving, tuple(evidence), _ANY_ADVICE, int(exposed.starts[0])
        )
    op = Op(int(sums(rows["op"], costs, len(Op)).argmax()))
    if op is not Op.UNKNOWN:
        evidence[0] += f" Most of it is {op_name(op)}."
    if run.missing_ranks or 2 * costs[waiting == UNKNOWN].sum() > costs.sum():
        evidence.append("Some of it may be waiting for ranks that this input does not show.")
    costs *= rows["op"] == op
    start, stack = int(rows["start"][costs.argmax()]), costliest_stack(run, rows["stack"], costs)
    return Loss(
        "communication", title, saving, tuple(evidence), _ADVICE.get(op, _ANY_ADVICE), start, stack
    )


def _holding_up(activity: Activity) -> Intervals:
    """A collective that runs alone only because the host is slow to launch costs nothing."""
    syncs = Intervals.of(activity.operators.take(activity.syncs))
    return (activity.comm - activity.compute) & (activity.in_queue(~activity.is_comm) | syncs)


def _is_large_on_host(activity: Activity) -> Rows:
    rows = activity.rank.collectives
    found: Rows = (message_bytes(activity.run, rows) >= _LARGE_ON_HOST) & (lengths(rows) > 0)
    return found


def _blocked(activity: Activity) -> Intervals:
    """When the host stood idle in a large collective that the CPU carried out."""
    rows = activity.rank.collectives
    is_large = _is_large_on_host(activity)
    indexes, idle = activity.blocking_collectives
    return Intervals.union(idle, np.where(is_large[indexes], rows["end"][indexes], UNKNOWN))
