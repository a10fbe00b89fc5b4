"""A phase takes all that its step lasted beyond a usual one. Was that time really the phase's?"""

import itertools
from typing import NamedTuple

import numpy as np

from rankscope.core.model.frames import Stack
from rankscope.core.model.run import Rank, Run
from rankscope.core.model.tables import SAMPLES, Rows
from rankscope.core.timing.arrivals import reached_times
from rankscope.core.timing.intervals import Intervals
from rankscope.core.timing.phases import PHASES, without_phases
from rankscope.core.timing.sampled_lines import LineTime, Window, costliest_lines


class SlowReturn(NamedTuple):
    line: LineTime
    is_waiting: bool
    """For another rank."""


def slow_return(run: Run, rank: Rank, rows: Rows) -> SlowReturn | None:
    """If most of these phases' time passed on a line of the training that followed them."""
    whole = Intervals.of(rows)
    added = whole - Intervals.of(rank.table(PHASES, keep=False))
    line = next(iter(costliest_lines(run, Window(rank, added))), None)
    if line is None or 2 * line.time < whole.total or not _trains(run, rank, line.stack, rows):
        return None
    calls = rank.collectives
    waiting = added & Intervals.union(reached_times(calls), calls["end"])
    return SlowReturn(line, 2 * waiting.total > line.time)


def _trains(run: Run, rank: Rank, stack: Stack, rows: Rows) -> bool:
    """It has more callers in common with some ordinary step than with any of the phases."""
    samples = rank.table(SAMPLES, keep=False)
    ordinary = Intervals.of(rank.steps, without_phases(run, rank.steps))

    def most_in_common(indexes: Rows) -> int:
        others = (run.stacks[index] for index in np.unique(indexes).tolist())
        return max((_callers_in_common(stack, other) for other in others), default=0)

    usual = samples["stack"][ordinary.contains(samples["start"])]
    return most_in_common(usual) > most_in_common(rows["stack"])


def _callers_in_common(first: Stack, second: Stack) -> int:
    pairs = zip(reversed(first), reversed(second), strict=False)
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
