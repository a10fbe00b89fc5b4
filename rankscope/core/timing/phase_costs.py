"""What the phases cost. Not all that their steps lasted beyond a usual one is theirs."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rankscope.core.model.columns import grouped
from rankscope.core.model.frames import Stack
from rankscope.core.model.phase import Phase
from rankscope.core.model.run import Rank, Run
from rankscope.core.model.tables import SAMPLES, Rows
from rankscope.core.timing.arrivals import reached_times
from rankscope.core.timing.device_steps import without_backlog
from rankscope.core.timing.freezes import active_lengths, suspensions
from rankscope.core.timing.intervals import NEVER, Intervals
from rankscope.core.timing.phases import PHASES, phases, without_phases
from rankscope.core.timing.sampled_lines import Window, costliest_lines

_NOTABLE_DELAY = 0.25
"""As a share of the mean delay after a phase."""


class SlowReturn(NamedTuple):
    stack: Stack
    total_ns: int
    phase_count: int
    """How many of the phases it followed."""
    is_waiting: bool
    """For another rank."""
    times: Intervals


@dataclass(frozen=True)
class PhaseCost:
    phase: Phase
    count: int
    total_ns: int
    stack: int
    """Of the longest. 0 for the start-up."""
    slow_return: SlowReturn | None = None
    """Not a part of `total_ns`."""


def billed_phases(run: Run, rank: Rank) -> Rows:
    """Its PHASES. An evaluation first waits for the training that the host has queued."""
    rows = phases(run)[rank.number]
    is_later = rows["kind"] != Phase.STARTUP
    if is_later.any():
        rows = rows.copy()
        rows[is_later] = without_backlog(rank, rows[is_later])
    return rows


def billed_times(run: Run, rank: Rank, phase: Phase) -> Intervals:
    rows = billed_phases(run, rank)
    rows = rows[rows["kind"] == phase]
    if not len(rows):
        return NEVER
    times = Intervals.of(rows) - suspensions(run, rank)
    slow = slow_return(run, rank, rows)
    return times - slow.times if slow else times


def phase_costs(run: Run, rank: Rank) -> Iterator[PhaseCost]:
    all_rows = billed_phases(run, rank)
    for indexes in grouped(all_rows["kind"]):
        rows = all_rows[indexes]
        times = active_lengths(run, rank, rows)
        longest, total = rows[times.argmax()], int(times.sum())
        phase, stack = Phase(longest["kind"]), int(longest["stack"])
        if phase is Phase.STARTUP:
            yield PhaseCost(phase, 1, total, stack)
        else:
            slow = slow_return(run, rank, rows)
            yield PhaseCost(phase, len(rows), total - (slow.total_ns if slow else 0), stack, slow)


def slow_return(run: Run, rank: Rank, rows: Rows) -> SlowReturn | None:
    """If most of these phases' time passed on a line of the training that followed them.

    A line whose callers do not tell is the phases' own if it follows at least half of them.
    """
    whole = Intervals.of(rows) - suspensions(run, rank)
    added = whole - Intervals.of(rank.table(PHASES, keep=False))
    line = next(iter(costliest_lines(run, Window(rank, added))), None)
    if line is None or 2 * line.time < whole.total:
        return None
    delays = added.within(rows["start"], rows["end"])
    is_delayed = delays >= _NOTABLE_DELAY * delays.mean()
    delayed = int(is_delayed.sum())
    with_training, with_phases = _shared_callers(run, rank, line.stack, rows)
    if with_phases > with_training or (with_phases == with_training and 2 * delayed >= len(rows)):
        return None
    calls = rank.collectives
    waiting = added & Intervals.union(reached_times(calls), calls["end"])
    total = min(int(line.time), added.total)
    times = added & Intervals.of(rows, is_delayed)
    return SlowReturn(line.stack, total, delayed, 2 * waiting.total > line.time, times)


def _shared_callers(run: Run, rank: Rank, stack: Stack, rows: Rows) -> tuple[int, int]:
    """The most callers that the stack shares with an ordinary step, and with one of the phases."""
    samples = rank.table(SAMPLES, keep=False)
    ordinary = Intervals.of(rank.steps, without_phases(run, rank.steps))

    def most_in_common(indexes: Rows) -> int:
        others = (run.stacks[index] for index in np.unique(indexes).tolist())
        return max((_callers_in_common(stack, other) for other in others), default=0)

    usual = samples["stack"][ordinary.contains(samples["start"])]
    return most_in_common(usual), most_in_common(rows["stack"])


def _callers_in_common(first: Stack, second: Stack) -> int:
    pairs = zip(reversed(first), reversed(second), strict=False)
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
