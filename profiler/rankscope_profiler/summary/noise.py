"""Tells a change between two sets of steps from their noise.

Neighbouring steps are slow together, so the test (Yuen's) runs on batches of steps.
"""

import math
from typing import NamedTuple

import numpy as np

from rankscope.core.model.tables import Rows
from rankscope_profiler.summary.step_index import MOST_BATCHES

_Z = 2.81  # 99.5%, two-sided
_TRIMMED = 0.2
_LEAST_CHANGE = 0.02  # two runs of one program differ by more than their steps suggest


class Shift(NamedTuple):
    before: float
    after: float
    noise: float | None
    """A difference up to this means nothing. None: there are too few steps to tell."""

    @property
    def is_real(self) -> bool:
        return self.noise is not None and abs(self.after - self.before) > self.noise


def compare_steps(before: Rows, after: Rows) -> Shift:
    """By the typical step; or by the mean if only that moved, as when every tenth step stalls."""
    batches = [np.array_split(side, min(len(side), MOST_BATCHES)) for side in (before, after)]
    middles = [np.array([_middle(batch) for batch in side]) for side in batches]
    means = [np.array([batch.mean() for batch in side]) for side in batches]
    typical, mean = _shift(middles, _TRIMMED), _shift(means, 0)
    return mean if mean.is_real and not typical.is_real else typical


def compare_batches(before: Rows, after: Rows) -> Shift:
    """The same, where only the means of the batches are at hand."""
    typical, mean = _shift([before, after], _TRIMMED), _shift([before, after], 0)
    return mean if mean.is_real and not typical.is_real else typical


def _middle(values: Rows) -> float:
    ordered = np.sort(values)
    return float(ordered[(len(values) - 1) // 2] + ordered[len(values) // 2]) / 2


def _shift(sides: list[Rows], trimmed: float) -> Shift:
    (before, spread, free), (after, other_spread, other_free) = (
        _centre(side, trimmed) for side in sides
    )
    if not free or not other_free:
        return Shift(before, after, None)
    variance, noise = spread + other_spread, 0.0
    if variance:
        freedom = variance**2 / (spread**2 / free + other_spread**2 / other_free)
        noise = _critical_t(freedom) * math.sqrt(variance)
    return Shift(before, after, max(noise, _LEAST_CHANGE * before))


def _centre(values: Rows, trimmed: float) -> tuple[float, float, int]:
    """The trimmed mean, its variance and its degrees of freedom."""
    ordered = np.sort(values).astype(float)
    cut = int(len(ordered) * trimmed)
    kept = ordered[cut : len(ordered) - cut]
    winsorized = np.clip(ordered, kept[0], kept[-1])
    squares = float(((winsorized - winsorized.mean()) ** 2).sum())
    return float(kept.mean()), squares / max(len(kept) * (len(kept) - 1), 1), len(kept) - 1


def _critical_t(freedom: float) -> float:
    """Student's t, by the first terms of its expansion around the normal distribution."""
    first = (_Z**3 + _Z) / 4
    second = (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96
    third = (3 * _Z**7 + 19 * _Z**5 + 17 * _Z**3 - 15 * _Z) / 384
    return _Z + first / freedom + second / freedom**2 + third / freedom**3
