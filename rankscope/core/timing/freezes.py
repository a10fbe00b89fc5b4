"""Times in which a process was stopped, as by Ctrl-Z, a debugger or a scheduler."""

from dataclasses import dataclass

import numpy as np

from rankscope.core.model.columns import lengths
from rankscope.core.model.notes import Note
from rankscope.core.model.run import Rank, Run
from rankscope.core.model.tables import Rows
from rankscope.core.timing.intervals import NEVER, Intervals


@dataclass(frozen=True, kw_only=True)
class Freeze(Note):
    """The process was stopped until the time of this note."""

    KIND = "gap"
    frozen_ns: int


def frozen_times(rank: Rank) -> Intervals:
    notes = rank.notes_of(Freeze)
    if not notes:
        return NEVER
    starts = [note.time - min(max(note.frozen_ns, 0), note.time) for note in notes]
    ends = [note.time for note in notes]
    return Intervals.union(np.array(starts, np.int64), np.array(ends, np.int64))


def suspensions(run: Run, rank: Rank) -> Intervals:
    """When the whole job was stopped, on this rank's clock."""
    return frozen_times(rank) if run.once(_was_suspended) else NEVER


def active_lengths(run: Run, rank: Rank, rows: Rows) -> Rows:
    """The lengths of a rank's rows, less the suspensions in them."""
    active: Rows = lengths(rows) - suspensions(run, rank).within(rows["start"], rows["end"])
    return active


def suspended_steps(run: Run) -> list[Rows]:
    """For each stopped rank, the numbers of the steps that a suspension of the job hit.

    A suspension passes for work on the ranks that computed just then, and for waiting on the rest.
    """
    if not run.once(_was_suspended):
        return []
    return [_steps_hit(rank) for rank in run if rank.notes_of(Freeze)]


def _steps_hit(rank: Rank) -> Rows:
    steps = rank.steps
    numbers: Rows = steps["step"][frozen_times(rank).within(steps["start"], steps["end"]) > 0]
    return numbers


def _was_suspended(run: Run) -> bool:
    """A few ranks that are stopped alone do hold the others up."""
    return 2 * sum(1 for rank in run if rank.notes_of(Freeze)) > len(run.ranks)
