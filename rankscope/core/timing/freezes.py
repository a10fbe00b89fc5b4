"""Times in which a process was stopped, as by Ctrl-Z, a debugger or a scheduler."""

from dataclasses import dataclass

import numpy as np

from rankscope.core.model.notes import Note
from rankscope.core.model.run import Rank, Run
from rankscope.core.model.tables import Rows
from rankscope.core.timing.intervals import Intervals


@dataclass(frozen=True, kw_only=True)
class Freeze(Note):
    """The process was stopped until the time of this note."""

    KIND = "gap"
    frozen_ns: int


def frozen_times(rank: Rank) -> Intervals:
    notes = rank.notes_of(Freeze)
    starts = [note.time - min(max(note.frozen_ns, 0), note.time) for note in notes]
    ends = [note.time for note in notes]
    return Intervals.union(np.array(starts, np.int64), np.array(ends, np.int64))


def suspended_steps(run: Run) -> list[Rows]:
    """For each stopped rank, the numbers of the steps that this hit, if most ranks were stopped.

    A suspension passes for work on the ranks that computed just then, and for waiting on the rest.
    A few ranks that are stopped alone do hold the others up.
    """
    stopped = [rank for rank in run if rank.notes_of(Freeze)]
    if 2 * len(stopped) <= len(run.ranks):
        return []
    return [_steps_hit(rank) for rank in stopped]


def _steps_hit(rank: Rank) -> Rows:
    steps = rank.steps
    numbers: Rows = steps["step"][frozen_times(rank).within(steps["start"], steps["end"]) > 0]
    return numbers
