"""A rank's steps as a chain of events, with the work and the waiting between them.

An event is a collective that the rank reaches, or the end of a step. Where the collectives run on a
device, the timeline is the device's.
"""

from dataclasses import dataclass

import numpy as np

from rankscope.core.model.collectives import CollectiveFlag, State
from rankscope.core.model.columns import count_distinct
from rankscope.core.model.run import Rank, Run
from rankscope.core.model.tables import UNKNOWN, Rows
from rankscope.core.timing.arrivals import arrivals, reached_times, reading_errors
from rankscope.core.timing.intervals import Intervals

_FEWEST_TO_TELL = 4
_CLEARLY_STEADIER = 0.8
_LATE_END = 0.2
"""A backend's thread may note the end of a call this share of it after the caller has gone on."""


@dataclass(frozen=True)
class Waits:
    """The collectives that held the rank up, or would have if it had come earlier."""

    row: Rows
    """Of COLLECTIVES."""
    after: Rows
    """The event after which the rank stood still for it."""
    arrival: Rows
    """When the last rank came, or UNKNOWN if this one did not depend on that."""


@dataclass(frozen=True)
class Timeline:
    """Each array has an item for each event, in the order of their times."""

    time: Rows
    row: Rows
    """Of COLLECTIVES, or UNKNOWN at the end of a step."""
    column: Rows
    """Which of the given steps it lies in, or UNKNOWN."""
    place: Rows
    """How many events came before it in its step."""
    work: Rows
    """The time since the event before it in which the rank was not held up."""
    held: Intervals
    waits: Waits


def runs_on_device(rank: Rank) -> bool:
    """Whether most of its steps hold a collective on a device."""
    outline = rank.outline
    on_device = outline.where(outline.kinds["flags"] & CollectiveFlag.ON_DEVICE.value != 0)
    if not len(on_device):
        return False
    steps = outline.column("step")
    return 2 * count_distinct(steps[on_device]) > count_distinct(steps)


def timeline(run: Run, rank: Rank, starts: Rows, ends: Rows) -> Timeline:
    """Over the steps that have these bounds."""
    rows, reached, arrival, left = _calls(run, rank)
    times = np.concatenate([starts[:1], reached, ends])
    event_rows = np.concatenate([[UNKNOWN], rows, np.full(len(ends), UNKNOWN)])
    order = np.argsort(times, kind="stable")
    order = order[(times[order] >= starts[0]) & (times[order] <= ends[-1])]
    times, event_rows = times[order], event_rows[order]
    columns = np.searchsorted(ends, times).clip(max=len(ends) - 1)
    columns[times <= starts[columns]] = UNKNOWN
    bounds = np.where(event_rows == UNKNOWN, np.arange(len(times)), 0)
    places = np.arange(len(times)) - np.append(-1, np.maximum.accumulate(bounds)[:-1]) - 1

    inside = (reached >= starts[0]) & (left <= ends[-1]) & (left >= reached)
    rows, reached, arrival, left = (part[inside] for part in (rows, reached, arrival, left))
    after, until = _standstills(times, reached, arrival, left)
    own_places = places[np.searchsorted(times, reached, side="right") - 1]
    holds = ~_overlaps_work(times, after, until, own_places)
    held = Intervals.union(times[after][holds], until[holds])
    work = np.append(0, np.diff(times) - held.within(times[:-1], times[1:]))
    waits = Waits(rows[holds], after[holds], arrival[holds])
    return Timeline(times, event_rows, columns, places, work, held, waits)


def _calls(run: Run, rank: Rank) -> tuple[Rows, Rows, Rows, Rows]:
    """The row of each timed collective, and when it was reached, reached by all, and left."""
    rows, table = rank.collectives, arrivals(run)[rank.number]
    reached = reached_times(rows)
    arrival = np.where(table["lead"] == UNKNOWN, UNKNOWN, reached + table["lead"])
    left = np.where(rows["end"] > 0, rows["end"], arrival)
    arrival[arrival > left + np.maximum(table["error"], 2 * reading_errors(rows))] = UNKNOWN
    on_device = rows["flags"] & CollectiveFlag.ON_DEVICE.value != 0
    if on_device.any():
        # A host that waits for other hosts costs nothing while its device has work.
        device_busy_until = np.maximum.accumulate(np.where(on_device, rows["end"], 0))
        reached = np.where(on_device, reached, np.maximum(reached, device_busy_until))
    chosen = np.flatnonzero((reached > 0) & (rows["state"] != State.FAILED))
    return chosen, reached[chosen], np.minimum(arrival, left)[chosen], left[chosen]


def _standstills(times: Rows, reached: Rows, arrival: Rows, left: Rows) -> tuple[Rows, Rows]:
    """The event after which the rank may have stood still for each call, and until when."""
    surely_open = left - (_LATE_END * (left - reached)).astype(np.int64)
    open_until = np.where(arrival == UNKNOWN, surely_open, arrival)
    after = np.searchsorted(times, np.maximum(open_until - 1, reached), side="right") - 1
    following = times[np.minimum(after + 1, len(times) - 1)]
    # If the rank went on to other calls, it is only sure to have waited until the others came.
    went_on = (times[after] > reached) | (following < surely_open)
    return after, np.minimum(np.where(went_on, open_until, left), following)


def _overlaps_work(times: Rows, after: Rows, until: Rows, places: Rows) -> Rows:
    """Which calls ran beside the rank's work, as all but the last of DDP's buckets do.

    Nothing records whether the caller waited. But if it did, its next event follows the end of the
    call at a steady distance from step to step, and if not, it follows the event before.
    """
    following = times[np.minimum(after + 1, len(times) - 1)]
    counts = np.bincount(places)

    def spread(values: Rows) -> Rows:
        means = np.bincount(places, values) / np.maximum(counts, 1)
        return np.bincount(places, np.abs(values - means[places]))

    # A call whose others had come long before holds nothing up, and tells nothing either.
    since_end = following - np.maximum(until, times[after])
    is_steadier = spread(following - times[after]) < _CLEARLY_STEADIER * spread(since_end)
    overlaps: Rows = (is_steadier & (counts >= _FEWEST_TO_TELL))[places]
    return overlaps
