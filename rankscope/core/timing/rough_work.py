"""Each rank's work in each step, estimated from its own record alone.

`step_times` compares every collective between all its ranks. In a large job that is worth doing
only if these estimates leave room for a finding.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rankscope._native import rings
from rankscope.core.model.run import Rank, Run
from rankscope.core.model.tables import COLLECTIVES, STEPS, Rows
from rankscope.core.timing.each_rank import on_all_cores
from rankscope.core.timing.roles import roles
from rankscope.core.timing.step_times import common_steps, covered_steps, has_timed_calls

MARGIN = 2
"""A difference between ranks is taken to be this many times as large as it seems."""

_MOST_UNTIMED_CALLS = 4


@dataclass(frozen=True)
class RoughWork:
    """Nanoseconds, with a row for each rank and a column for each ordinary step that all have."""

    ranks: list[Rank]
    roles: list[list[int]]
    steps: Rows
    lengths: Rows
    estimates: tuple[Rows, Rows]
    """The time with no call open, which misses work beside a call that stays open for long, and
    the time in which the rank did not stand still until a call ended, which misses work beside
    short ones."""
    beyond_calls: Rows
    """The step less the lengths of all its calls, which may be negative. However calls overlap,
    those of the rank that comes last are the shortest."""


class _RankWork(NamedTuple):
    steps: Rows
    times: Rows
    """The lengths of the steps, the two estimates, and the time beyond the calls."""
    untimed_calls: int


def rough_work(run: Run) -> RoughWork | None:
    """None for a small run, one without steps, or if a rank's own record hides its waits."""
    applies = run.is_large and any(rank.has(STEPS) for rank in run)
    return run.once(_rough_work) if applies else None


def _rough_work(run: Run) -> RoughWork | None:
    works = dict(zip(run, on_all_cores(_work_of, list(run)), strict=True))
    ranks = [rank for rank in run if has_timed_calls(rank)]
    if len(ranks) < 2 or any(works[rank].untimed_calls > _MOST_UNTIMED_CALLS for rank in ranks):
        return None
    steps, is_ordinary = common_steps(run, ranks, (works[rank].steps for rank in ranks))
    if not len(steps):
        return None
    steps = steps[is_ordinary]
    times = np.empty((4, len(ranks), len(steps)), np.float32)
    for row, rank in enumerate(ranks):
        work = works.pop(rank)
        times[:, row] = work.times.take(work.steps.searchsorted(steps), axis=1)
    return RoughWork(ranks, roles(run, ranks), steps, times[0], (times[1], times[2]), times[3])


def _work_of(rank: Rank) -> _RankWork:
    collectives = rank.table(COLLECTIVES, keep=False)
    steps = covered_steps(rank, collectives)
    in_calls = np.zeros((4, len(steps)), np.int64)
    untimed = rings.time_in_calls(collectives, steps["start"], steps["end"], *in_calls[1:])
    times = (steps["end"] - steps["start"] - in_calls).astype(np.float32)
    return _RankWork(steps["step"].copy(), times, untimed)
