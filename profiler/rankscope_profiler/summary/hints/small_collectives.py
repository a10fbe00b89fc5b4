"""Many collectives on a few numbers each, where one on all of them would do."""

from collections.abc import Iterator

import numpy as np

from rankscope.core.model.collectives import Op
from rankscope.core.model.columns import grouped, lengths, median
from rankscope.core.text import duration
from rankscope.core.timing.intervals import Intervals
from rankscope_profiler.summary.activity import Activity
from rankscope_profiler.summary.collectives import message_bytes, op_name
from rankscope_profiler.summary.hints.loss import Loss, steps_window

_WORTH = 0.1
_FEWEST_PER_STEP = 8
_MOST_BYTES = 1024
_CAN_BE_JOINED = (Op.ALL_REDUCE, Op.BROADCAST, Op.REDUCE, Op.ALL_GATHER, Op.BARRIER)


def small_collectives(activity: Activity) -> Iterator[Loss]:
    run, steps, rows = activity.run, activity.steps, activity.rank.collectives
    chosen = steps.steady & steps.reached_by(rows["issued"])
    if not chosen.any() or len(rows) < _FEWEST_PER_STEP * chosen.sum():
        return
    window = steps_window(activity, chosen)
    rows = rows.compress(np.isin(rows["op"], _CAN_BE_JOINED) & (rows["stack"] != 0))
    rows = rows.compress(window.times.contains(rows["issued"]) & (lengths(rows) > 0))
    rows = rows.compress(message_bytes(run, rows) <= _MOST_BYTES)
    calls = rows[max(grouped(rows["stack"]), key=len, default=slice(0))]
    timed_steps = len(np.unique(calls["step"]))  # a device's times may be of sampled steps only
    if not timed_steps or len(calls) < _FEWEST_PER_STEP * timed_steps:
        return
    # The first of a step waits for a late rank, as a joined one would.
    later = calls[1:][np.diff(calls["step"]) == 0]
    starts = later["start"] if len(activity.work) else np.minimum(later["issued"], later["start"])
    lost = Intervals.union(starts, later["end"]).total
    if not (saving := window.saving(lost, _WORTH)):
        return
    evidence = (
        f"This line calls {op_name(calls['op'][0])} {len(calls) // timed_steps:,} times per step, "
        f"on a few numbers. Each takes about {duration(median(lengths(calls)))}."
    )
    advice = "Stack the values and make one call, or do it only every so many steps."
    title = "Too many small syncs"
    start, stack = int(calls["start"][0]), run.stacks[calls["stack"][0]]
    yield Loss("small_collectives", title, saving, (evidence,), advice, start, stack)
