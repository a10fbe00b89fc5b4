"""A rank's steps, and which of them the statistics may use."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rankscope.core import tables
from rankscope.core.run import Rank, Run
from rankscope.core.tables import UNKNOWN, Rows, SpanKind
from rankscope.profiler.summary.columns import lengths, median, named
from rankscope.profiler.summary.intervals import Intervals

MOST_BATCHES = 20
_SLOW_START = 2


@dataclass(frozen=True)
class StepIndex:
    rows: Rows
    """STEPS"""
    steady: Rows
    """All steps but a first one that includes the start-up."""
    detailed: Rows
    """The steps whose operators and kernels are all in the input."""

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def lengths(self) -> Rows:
        return lengths(self.rows)

    @cached_property
    def sampled(self) -> Rows:
        found: Rows = self.steady & self.detailed
        return found

    def position_of(self, times: Rows) -> Rows:
        """The row of the step in which each time lies, or UNKNOWN."""
        last = np.searchsorted(self.rows["start"], times, side="right") - 1
        return np.where(times < np.append(self.rows["end"], 0)[last], last, UNKNOWN)

    def covered(self, intervals: Intervals) -> Rows:
        return intervals.within(self.rows["start"], self.rows["end"])

    def batches(self, chosen: Rows) -> "Batches":
        count = int(chosen.sum())
        numbers = np.arange(count) * min(count, MOST_BATCHES) // max(count, 1)
        of_step = np.full(len(self) + 1, UNKNOWN)
        of_step[:-1][chosen] = numbers
        return Batches(self, of_step, np.bincount(numbers))


@dataclass(frozen=True)
class Batches:
    """Runs of neighbouring steps. How much their averages differ is the measure of noise."""

    steps: StepIndex
    of_step: Rows
    sizes: Rows

    def of(self, times: Rows) -> Rows:
        found: Rows = self.of_step[self.steps.position_of(times)]
        return found


def index_steps(run: Run, rank: Rank) -> StepIndex:
    rows = rank.steps if len(rank.steps) else _between_optimizer_steps(run, rank)
    rows = rows.compress(lengths(rows) > 0)
    times = lengths(rows)
    steady = np.ones(len(rows), bool)
    if len(rows) > 1:
        steady[0] = rows["step"][0] != 0 and times[0] <= _SLOW_START * median(times[1:])
    return StepIndex(rows, steady, _still_detailed(rank, rows))


def _between_optimizer_steps(run: Run, rank: Rank) -> Rows:
    """A profiler that was never told of steps still saw the optimizer."""
    spans = rank.spans.compress(rank.spans["kind"] == SpanKind.OPTIMIZER)
    spans = spans.compress(named(run, spans["name"], lambda name: ".step" in name))
    ends = Intervals.of(spans, spans["name"] == spans["name"][:1]).ends
    rows = tables.STEPS.rows(max(len(ends) - 1, 0))
    rows["start"], rows["end"], rows["step"] = ends[:-1], ends[1:], np.arange(1, len(ends))
    rows["detailed"] = 1
    return rows


def _still_detailed(rank: Rank, rows: Rows) -> Rows:
    """A ring drops its oldest events, and with them the front of the first step that has any."""
    detailed: Rows = rows["detailed"] != 0
    operators, events = rank.operators, rank.device_events
    is_operator = operators["kind"] == SpanKind.OPERATOR
    firsts = [operators["start"][is_operator.argmax()]] if len(operators) else []
    firsts += [events["start"][(events["start"] > 0).argmax()]] if len(events) else []
    if not firsts:
        return np.zeros(len(rows), bool)
    begun = detailed & (rows["start"] < max(firsts))
    whole: Rows = detailed & ~begun
    return whole if begun.sum() > 1 and whole.any() else detailed
