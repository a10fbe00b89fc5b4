"""A rank's steps as a chain of events, with the work and the waiting between them.

An event is a collective that the rank reaches, or the end of a step. Where the collectives run on a
device, the timeline is the device's.
"""

from dataclasses import dataclass

import numpy as np

from rankscope._native import rings
from rankscope.core.model.collectives import CollectiveFlag
from rankscope.core.model.columns import count_distinct
from rankscope.core.model.run import Rank, Run
from rankscope.core.model.tables import Rows
from rankscope.core.timing.arrivals import arrivals, reading_errors
from rankscope.core.timing.intervals import Intervals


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
    held_until: Rows
    """The rank stood still from the event until then."""
    waits: Waits

    @property
    def held(self) -> Intervals:
        return Intervals.union(self.time, self.held_until)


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
    rows, table = rank.collectives, arrivals(run)[rank.number]
    errors = np.maximum(table["error"], 2 * reading_errors(rows))
    events = np.empty((5, len(rows) + len(ends) + 1), np.int64)
    waits = np.empty((3, len(rows)), np.int64)
    event_count, wait_count = rings.timeline(
        rows, table["lead"], errors, starts, ends, [*events], [*waits]
    )
    times, event_rows, columns, places, held_until = events[:, :event_count]
    work = np.append(0, times[1:] - held_until[:-1])
    return Timeline(
        times, event_rows, columns, places, work, held_until, Waits(*waits[:, :wait_count])
    )
