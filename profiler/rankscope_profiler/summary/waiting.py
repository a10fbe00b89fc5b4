"""The time that a rank loses to other ranks, and the rank that the others wait for."""

from dataclasses import dataclass

import numpy as np

from rankscope.core.model.collectives import CollectiveFlag
from rankscope.core.model.columns import median
from rankscope.core.model.tables import UNKNOWN
from rankscope.core.timing.arrivals import arrivals
from rankscope.core.timing.intervals import Intervals
from rankscope_profiler.summary.activity import Activity

_WORTH_NAMING = 0.05
_LEAD_OVER_THE_NEXT = 2


@dataclass(frozen=True)
class Waiting:
    """Over the collectives that are lined up with another rank's, after the start-up."""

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
    if (on_host := waited & ~on_device).any():
        idle = np.maximum(starts[on_host], activity.idle_since(ends[on_host]))
        lost |= Intervals.union(idle, ends[on_host])
    return lost


def waiting_figures(activity: Activity) -> Waiting | None:
    rows, split = activity.rank.collectives, arrivals(activity.run)[activity.rank.number]
    begins = 0 if activity.steps.steady.all() else activity.steps.rows["end"][0]
    is_steady, is_split = rows["start"] >= begins, split["waiting"] != UNKNOWN
    chosen, unsplit = is_steady & is_split, Intervals.of(rows, is_steady & ~is_split)
    if not chosen.any():
        return None
    rows, split = rows[chosen], split[chosen]
    errors = split["error"][split["waiting"] > 0]
    span = Intervals.of(rows).span
    return Waiting(
        collectives=len(rows),
        span_ns=max(span, int(activity.steps.lengths[activity.steps.steady].sum())),
        waited_ns=Intervals.union(rows["start"], rows["start"] + split["waiting"]).total,
        unsplit_ns=unsplit.total,
        # The waits for collectives that are in flight together are one and the same.
        caused_ns=Intervals.union(rows["start"] - split["caused"], rows["start"]).total,
        last_in=int(np.count_nonzero(split["caused"])),
        clock_error_ns=median(errors) if len(errors) else 0,
    )


def waited_for(ranks: dict[int, Waiting]) -> WaitedFor | None:
    """Nobody, unless one rank stands out. One that is late because it waited itself does not."""
    if len(ranks) < 2:
        return None
    # What every rank waits, as in the bubbles of a pipeline, was passed on by nobody.
    least = min(own.waited_ns for own in ranks.values())
    least += min(own.unsplit_ns for own in ranks.values())
    net = {
        number: own.caused_ns - (own.waited_ns + own.unsplit_ns - least)
        for number, own in ranks.items()
    }
    number, runner_up = sorted(net, key=lambda number: -net[number])[:2]
    own = ranks[number]
    bars = (_WORTH_NAMING * own.span_ns, _LEAD_OVER_THE_NEXT * net[runner_up], own.caused_ns / 2)
    if net[number] <= max(bars):
        return None
    error = max(other.clock_error_ns for other in ranks.values())
    return WaitedFor(number, own.caused_ns, own.last_in, own.collectives, error)
