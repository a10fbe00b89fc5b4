"""A rank's steps, and which of them the statistics may use."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rankscope.core.model import tables
from rankscope.core.model.columns import lengths, named
from rankscope.core.model.run import Rank, Run
from rankscope.core.model.tables import UNKNOWN, Rows, SpanKind
from rankscope.core.timing.device_steps import step_lengths
from rankscope.core.timing.intervals import Intervals
from rankscope.core.timing.phases import ordinary_steps

MOST_BATCHES = 20
_SMALLEST_RING = 1000


@dataclass(frozen=True)
class StepIndex:
    rows: Rows
    """STEPS"""
    lengths: Rows
    ends: Rows
    """Like `lengths`, the device's where the host's would mislead."""
    is_timed: Rows
    """False where only the host's misleading time is left."""
    ordinary: Rows
    """The steps with no start-up, evaluation or checkpoint in them."""
    asked_for: Rows | None
    """The steps that the user chose, or None for the whole input."""
    _first_detail: Callable[[], int]
    """When the input's operators and kernels begin, or UNKNOWN. To ask is to decode them."""
    _launch_times: Callable[[], Rows]

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def device_excess(self) -> Rows:
        """By how much each step took longer than on the host. Negative where that caught up."""
        excess: Rows = self.lengths - lengths(self.rows)
        return excess

    @cached_property
    def steady(self) -> Rows:
        """The steps of the statistics. All that were asked for, if none is ordinary."""
        if self.asked_for is None:
            return self.ordinary
        chosen: Rows = self.ordinary & self.asked_for
        return chosen if chosen.any() else self.asked_for

    def keeps(self, times: Rows) -> Rows:
        """Which of these times lie in what the user asked for."""
        if self.asked_for is None:
            return np.ones(len(times), bool)
        return np.append(self.asked_for, False)[self.position_of(times)]

    @cached_property
    def detailed(self) -> Rows:
        """The steps whose operators and kernels are all in the input."""
        first = self._first_detail()
        detailed = self._from(first, (self.rows["detailed"] != 0) & (first != UNKNOWN))
        # Kernels may be traced in only some of them. In the others the GPU would seem idle.
        has_kernels = np.zeros(len(self) + 1, bool)
        has_kernels[self.position_of(self._launch_times())] = True
        traced: Rows = detailed & has_kernels[:-1]
        return traced if traced.any() else detailed

    def reached_by(self, times: Rows) -> Rows:
        """The steps for which a table with these start times has not lost its events."""
        every = np.ones(len(self), bool)
        return self._from(int(times[0]), every) if len(times) >= _SMALLEST_RING else every

    def _from(self, first: int, chosen: Rows) -> Rows:
        """A ring drops its oldest events, so the first step that has any may lack its front."""
        begun = chosen & (self.rows["start"] < first)
        whole: Rows = chosen & ~begun
        return whole if begun.sum() > 1 and whole.any() else chosen

    @cached_property
    def sampled(self) -> Rows:
        sampled: Rows = self.steady & self.detailed
        return sampled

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
        batches: Rows = self.of_step[self.steps.position_of(times)]
        return batches


def index_steps(
    run: Run,
    rank: Rank,
    spans: Rows,
    asked_for: Sequence[int] | None,
    first_detail: Callable[[], int],
    launch_times: Callable[[], Rows],
) -> StepIndex:
    rows = rank.steps if len(rank.steps) else _between_optimizer_steps(run, spans)
    rows = rows.compress(lengths(rows) > 0)
    times, ends, is_true = step_lengths(run, rank, rows)
    rows = rows[: len(times)]
    chosen = None if asked_for is None else np.isin(rows["step"], asked_for)
    ordinary = ordinary_steps(run, rows)
    if (ordinary & is_true).any():
        ordinary &= is_true
    return StepIndex(rows, times, ends, is_true, ordinary, chosen, first_detail, launch_times)


def _between_optimizer_steps(run: Run, spans: Rows) -> Rows:
    """A profiler that was never told of steps still saw the optimizer."""
    spans = spans.compress(spans["kind"] == SpanKind.OPTIMIZER)
    spans = spans.compress(named(run, spans["name"], lambda name: ".step" in name))
    ends = Intervals.of(spans, spans["name"] == spans["name"][:1]).ends
    rows = tables.STEPS.rows(max(len(ends) - 1, 0))
    rows["start"], rows["end"], rows["step"] = ends[:-1], ends[1:], np.arange(1, len(ends))
    rows["detailed"] = 1
    return rows
