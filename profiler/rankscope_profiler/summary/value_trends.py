"""The course of the loss and of the norms over a rank's steps."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rankscope.core.model.run import Rank
from rankscope.core.model.values import step_values

_POINTS = 40


@dataclass(frozen=True)
class ValueTrend:
    """A value that is not finite is None, since JSON has no number for it."""

    name: str
    first_step: int
    last_step: int
    first: float | None
    last: float | None
    highest: float | None
    highest_step: int
    points: list[float | None]
    """The highest value in each of some equally long stretches, so that a spike shows."""


def value_trends(rank: Rank, chosen: Sequence[int] | None) -> list[ValueTrend]:
    trends = []
    for name, (steps, _, values) in step_values(rank).items():
        if chosen is not None:
            is_chosen = np.isin(steps, chosen)
            steps, values = steps[is_chosen], values[is_chosen]
        if not len(steps):
            continue
        bounds = np.linspace(steps[0], steps[-1] + 1.0, _POINTS, endpoint=False)
        starts = np.unique(np.searchsorted(steps, bounds).clip(max=len(steps) - 1))
        peak = int(np.argmax(values))
        trends.append(
            ValueTrend(
                name=name,
                first_step=int(steps[0]),
                last_step=int(steps[-1]),
                first=_finite(values[0]),
                last=_finite(values[-1]),
                highest=_finite(values[peak]),
                highest_step=int(steps[peak]),
                points=[_finite(value) for value in np.maximum.reduceat(values, starts)],
            )
        )
    return trends


def _finite(value: float) -> float | None:
    return float(value) if np.isfinite(value) else None
