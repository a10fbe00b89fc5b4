"""One rank's steps: those that are worth a look, and each beside a typical one."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rankscope.core.model.columns import median, percentile
from rankscope.core.model.finding import Finding, Kind
from rankscope.core.model.phase import Phase
from rankscope.core.model.run import Rank, Run
from rankscope.core.model.tables import Rows
from rankscope.core.timing.phases import phases, startup_steps
from rankscope_profiler.summary.activity import Activity
from rankscope_profiler.summary.step_view import StepView, StepViews
from rankscope_profiler.summary.steps import slow_steps
from rankscope_profiler.summary.trend import StepChange, step_change
from rankscope_tui.reading import Reading
from rankscope_tui.views.base import NothingToShow

_MOST_LISTED = 100
"""Of each mark."""
_ABOUT_VALUES = (Kind.SPIKE, Kind.NAN, Kind.DRIFT)


class Mark(enum.Enum):
    """Its sign, its name and its style."""

    FINDING = "✗", "finding", "bold red"
    OUTLIER = "!", "outlier", "bold yellow"
    CHANGE = "Δ", "change", "bold magenta"
    CHECKPOINT = "C", "checkpoint", "cyan"
    EVALUATION = "E", "evaluation", "green"
    STARTUP = "S", "start-up", "bright_black"


class MarkedStep(NamedTuple):
    step: int
    view: StepView
    marks: tuple[Mark, ...]


@dataclass(frozen=True)
class RankSteps:
    number: int
    numbers: Rows
    """Of the steps that `views` has, ascending."""
    median_ns: int
    p95_ns: int
    change: StepChange | None
    marks: dict[Mark, Rows]
    """The steps with each, ascending."""
    listed: list[MarkedStep]
    """In the order of `Mark`; outliers with the slowest first."""
    views: StepViews

    def nearest(self, step: int) -> int:
        return self.following(step, 0)

    def following(self, step: int, by: int) -> int:
        index = int(self.numbers.searchsorted(step)) + by
        return int(self.numbers[max(min(index, len(self.numbers) - 1), 0)])


def steps_of(reading: Reading, number: int) -> RankSteps:
    steps = None
    if rank := reading.run.ranks.get(number):
        steps = reading.derived(_rank_steps, rank, _steps_of_findings(reading.findings))
    if steps is None:
        raise NothingToShow(
            f"The input has no finished step of rank {number}.\n\n"
            "Record the job: rankscope run -- COMMAND\nA step ends when the optimizer has stepped."
        )
    return steps


def _steps_of_findings(findings: Sequence[Finding]) -> tuple[int, ...]:
    steps = (finding.step for finding in findings if finding.kind in _ABOUT_VALUES)
    return tuple(step for step in steps if step is not None)


def _rank_steps(run: Run, rank: Rank, steps_of_findings: tuple[int, ...]) -> RankSteps | None:
    activity = Activity(run, rank)
    index = activity.steps
    if not len(index):
        return None
    numbers, change = index.rows["step"].astype(np.int64), activity.once(step_change)
    marks = {
        Mark.FINDING: np.array(steps_of_findings, np.int64),
        Mark.OUTLIER: numbers[slow_steps(activity)],
        Mark.CHANGE: np.array([change.step] if change and change.is_clear else [], np.int64),
        Mark.CHECKPOINT: _steps_with(run, Phase.CHECKPOINT),
        Mark.EVALUATION: _steps_with(run, Phase.EVALUATION),
        Mark.STARTUP: numbers[: startup_steps(index.rows)],
    }
    views = StepViews(activity)
    views.of(int(numbers[index.lengths.argmax()]))  # what it keeps is computed here, off the loop
    marks_of: dict[int, list[Mark]] = {}
    for mark, steps in marks.items():
        for step in steps[:_MOST_LISTED].tolist():
            marks_of.setdefault(step, []).append(mark)
    listed = [
        MarkedStep(step, view, tuple(step_marks))
        for step, step_marks in marks_of.items()
        if (view := views.of(step))
    ]
    times = index.lengths[index.ordinary]
    return RankSteps(
        number=rank.number,
        numbers=np.unique(numbers),
        median_ns=median(times),
        p95_ns=percentile(times, 95),
        change=change,
        marks={mark: np.sort(steps) for mark, steps in marks.items() if len(steps)},
        listed=listed,
        views=views,
    )


def _steps_with(run: Run, phase: Phase) -> Rows:
    """On any rank, since the others wait for it. The latest come first."""
    steps = np.concatenate([rows["step"][rows["kind"] == phase] for rows in phases(run).values()])
    latest_first: Rows = np.unique(steps[steps >= 0]).astype(np.int64)[::-1]
    return latest_first
