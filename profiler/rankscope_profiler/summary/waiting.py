"""The time that a rank loses to other ranks, and the rank that the others wait for."""

from dataclasses import dataclass

import numpy as np

from rankscope.core.model.collectives import CollectiveFlag
from rankscope.core.model.columns import median
from rankscope.core.model.tables import UNKNOWN
from rankscope.core.timing.arrivals import arrivals
from rankscope.core.timing.intervals import Intervals
from rankscope.core.timing.step_times import step_times
from rankscope_profiler.summary.activity import Activity

_WORTH_NAMING = 0.05
_LEAD_OVER_THE_NEXT = 2


@dataclass(frozen=True)
class Waiting:
    """Over the collectives that are lined up with another rank's, in ordinary steps."""

    collectives: int
    span_ns: int
    waited_ns: int
    """In how much of the span the rank was in a collective that another had not reached."""
    unsplit_ns: int
    """Its time in collectives that cannot be split, because their other ranks are not known."""
    caused_ns: int
    """How long the others waited, on average, where the clocks prove that this rank came last."""
    last_in: int
    clock_error_ns: int


@dataclass(frozen=True)
class WaitedFor:
    rank: int
    caused_ns: int
    last_in: int
    collectives: int
    clock_error_ns: int


def lost_to_waiting(activity: Activity) -> Intervals:
    """When the rank waited for another and had nothing else to do."""
    rows, split = activity.rank.collectives, arrivals(activity.run)[activity.rank.number]
    waited = split["waiting"] > 0
    starts, ends = rows["start"], rows["start"] + split["waiting"]
    on_device = waited & (rows["flags"] & CollectiveFlag.ON_DEVICE.value != 0)
    lost = Intervals.union(starts[on_device], ends[on_device]) - activity.compute
    if len(lost) and not len(activity.compute) and (times := step_times(activity.run)):
        # Without kernels, only the timeline tells which waits the device computed beside.
        lost &= times.timeline(activity.run, times.ranks.index(activity.rank)).held
    if (on_host := waited & ~on_device).any():
        idle = np.maximum(starts[on_host], activity.idle_since(ends[on_host]))
        lost |= Intervals.union(idle, ends[on_host])
    return lost


def waiting_figures(activity: Activity) -> Waiting | None:
    rows, split = activity.rank.collectives, arrivals(activity.run)[activity.rank.number]
    steps, is_split = activity.steps, split["waiting"] != UNKNOWN
    # A device may reach a collective several steps after its host issued it.
    issued = np.where(rows["issued"] > 0, rows["issued"], rows["start"])
    # What comes before the first step or after the last, as a final evaluation, is in none.
    is_steady = np.append(steps.steady, not len(steps))[steps.position_of(issued)]
    chosen, unsplit = is_steady & is_split, Intervals.of(rows, is_steady & ~is_split)
    if not chosen.any():
        return None
    rows, split = rows.compress(chosen), split.compress(chosen)
    caused = arrivals(activity.run).caused(activity.rank.number)[chosen]
    errors = split["error"][split["waiting"] > 0]
    span = 0 if len(steps) else Intervals.of(rows).span
    return Waiting(
        collectives=len(rows),
        span_ns=max(span, int(activity.steps.lengths[activity.steps.steady].sum())),
        waited_ns=Intervals.union(rows["start"], rows["start"] + split["waiting"]).total,
        unsplit_ns=unsplit.total,
        # The waits for collectives that are in flight together are one and the same.
        caused_ns=Intervals.union(rows["start"] - caused, rows["start"]).total,
        last_in=int(np.count_nonzero(caused)),
        clock_error_ns=median(errors) if len(errors) else 0,
    )


def waited_for(ranks: dict[int, Waiting]) -> WaitedFor | None:
    """Nobody, unless one rank stands out. One that is late because it waited itself does not."""
    if len(ranks) < 2:
        return None
    # What every rank waits, as in the bubbles of a pipeline, was passed on by nobody.
    least = min(waits.waited_ns for waits in ranks.values())
    least += min(waits.unsplit_ns for waits in ranks.values())
    # What every rank causes, as when ranks are last by chance, sets none of them apart.
    common = min(waits.caused_ns for waits in ranks.values())
    net = {
        number: waits.caused_ns - common - (waits.waited_ns + waits.unsplit_ns - least)
        for number, waits in ranks.items()
    }
    number, runner_up = sorted(net, key=lambda number: -net[number])[:2]
    waits = ranks[number]
    bars = (
        _WORTH_NAMING * waits.span_ns,
        _LEAD_OVER_THE_NEXT * net[runner_up],
        waits.caused_ns / 2,
    )
    if net[number] <= max(bars):
        return None
    error = max(other.clock_error_ns for other in ranks.values())
    return WaitedFor(number, waits.caused_ns, waits.last_in, waits.collectives, error)
