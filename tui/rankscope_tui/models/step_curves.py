"""A rank's step times and recorded values, as curves over the steps."""

from typing import NamedTuple

import numpy as np

from rankscope.core.model.columns import lengths, percentile
from rankscope.core.model.run import Rank, Run
from rankscope.core.model.tables import Rows
from rankscope.core.model.values import step_values
from rankscope.core.text import duration
from rankscope.core.timing.device_steps import step_lengths
from rankscope.core.timing.phases import startup_steps
from rankscope.core.timing.step_times import step_times
from rankscope_profiler.summary.activity import Activity
from rankscope_sanitizer.memory.history import History
from rankscope_tui.plots import Scale, Series

STEP_TIME = "step time"
OWN_WORK = "own work"

_HEADROOM = 3
"""Times the 95th percentile: one long pause must not flatten all other steps."""
_LOGARITHMIC_FROM = 100


class StepCurve(NamedTuple):
    series: Series
    scale: Scale


def finished_steps(run: Run, rank: Rank) -> Rows:
    """Where the input numbers no steps, they are those between the optimizer's."""
    return rank.steps if len(rank.steps) else Activity(run, rank).steps.rows


def step_curves(run: Run, rank: Rank) -> dict[str, StepCurve]:
    curves = {}
    if step_time := step_time_curve(run, rank):
        curves[STEP_TIME] = step_time
    times = step_times(run)
    if times and times.steps[0] >= 0 and rank in times.ranks:
        row = times.ranks.index(rank)
        work = times.end[row] - times.start[row] - times.waiting[row]
        curves[OWN_WORK] = StepCurve(Series(times.steps, work), _time_scale(work))
    for label, series in step_values(rank).items():
        curves[label] = StepCurve(Series(series.steps, series.values), _value_scale(series.values))
    return curves


def step_time_curve(run: Run, rank: Rank) -> StepCurve | None:
    """Steps that the ring has dropped have the mean time between two readings of the memory."""
    rows = finished_steps(run, rank)
    rows = rows[lengths(rows) > 0]
    if not len(rows):
        return None
    times, _, is_true = step_lengths(run, rank, rows)
    rows, times = rows[: len(times)][is_true], times[is_true]
    steps = rows["step"]
    scale = _time_scale(times[startup_steps(rows) :])
    if (np.diff(steps) <= 0).any():  # a count that was set back keeps its later steps
        steps, latest = np.unique(steps[::-1], return_index=True)
        times = times[::-1][latest]
    earlier = History(rank).rows
    earlier = earlier[(earlier["step"] >= 0) & (earlier["step"] < steps[0])]
    earlier = earlier[np.unique(earlier["step"], return_index=True)[1]]
    means = np.diff(earlier["time"]) / np.diff(earlier["step"])
    return StepCurve(Series(np.append(earlier["step"][:-1], steps), np.append(means, times)), scale)


def common_scale(curves: list[StepCurve]) -> Scale:
    scales = [curve.scale for curve in curves]
    bottom, top = min(scale.bottom for scale in scales), max(scale.top for scale in scales)
    return Scale(bottom, top, scales[0].write, bottom > 0 and top > _LOGARITHMIC_FROM * bottom)


def number(value: float | str | None, digits: int = 3) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return f"{value:.{digits}g}" if np.isfinite(value) else "not finite"


def _time_scale(times: Rows) -> Scale:
    return Scale(0, min(int(times.max()), _HEADROOM * percentile(times, 95)), duration)


def _value_scale(values: Rows) -> Scale:
    finite = values[np.isfinite(values)]
    bottom, top = (float(finite.min()), float(finite.max())) if len(finite) else (0.0, 1.0)
    return Scale(min(bottom, 0) if bottom == top else bottom, top, number)
