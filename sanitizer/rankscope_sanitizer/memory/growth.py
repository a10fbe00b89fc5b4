"""Tells steady growth from warm-up, caches that level off, sawteeth, noise and single jumps."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

FEWEST_TURNS = 16
_FEWEST_RISES = 4
_MANY_RISES = 16
_START_UP = 0.1
"""The part of a run in which memory that is given back says nothing about the rest."""
_MOST_OF_THE_RUN = 0.6


@dataclass(frozen=True)
class Growth:
    """It began after `first_turn`, and was still going on at `last_turn`."""

    first_turn: int
    last_turn: int
    amount: float

    @property
    def turns(self) -> int:
        return self.last_turn - self.first_turn

    @property
    def per_turn(self) -> float:
        return self.amount / self.turns


def floor_of(levels: Floats) -> Floats:
    """At each sample, what was never given back afterwards."""
    return np.minimum.accumulate(levels[::-1])[::-1]


def kept_gain(turns: NDArray[Any], levels: NDArray[Any], during: Growth) -> float:
    """How much of what another series gained in that time it kept."""
    floor = floor_of(levels.astype(float))
    return float(floor[-1] - np.interp(during.first_turn, turns, floor))


def steady_growth(turns: Floats, levels: Floats, least: float = 1) -> Growth | None:
    """The longest steady growth that lasts to the last sample. `turns` increase."""
    if len(turns) <= _FEWEST_RISES or levels[-1] - levels.min() < least:
        return None
    floor = floor_of(levels)
    least = max(least, 2 * _deepest_fall(turns, levels))
    starts = np.flatnonzero(_could_start(turns, floor, least))
    for start in starts.tolist():
        if _is_still_rising(turns[start:], floor[start:]):
            return Growth(int(turns[start]), int(turns[-1]), float(floor[-1] - floor[start]))
    return None


def _deepest_fall(turns: Floats, levels: Floats) -> float:
    """What is given back once, as at the end of an epoch, will be given back again."""
    later = levels[turns >= turns[0] + _START_UP * (turns[-1] - turns[0])]
    return float((np.maximum.accumulate(later) - later).max())


def _could_start(turns: Floats, floor: Floats, least: float) -> NDArray[np.bool_]:
    """For each sample, whether the floor rises evenly from it to the end."""
    spans, gains = turns[-1] - turns, floor[-1] - floor
    marks = np.interp(turns[:, None] + spans[:, None] * np.arange(-1, 5) / 4, turns, floor)
    before, *quarters = np.diff(marks).T
    first_rise = np.append(np.diff(floor), 0)
    rises = np.cumsum(first_rise[::-1] > 0)[::-1]
    even = np.min(quarters, axis=0) >= 0.3 * gains / 4
    keeps_pace = quarters[2] + quarters[3] >= 0.7 * (quarters[0] + quarters[1])
    # The tail of any curve that levels off looks straight, so a late start must be a real onset.
    most_before = np.where(spans >= _MOST_OF_THE_RUN * spans[0], 1.3, 0.5) * gains / 4
    onset = (spans >= (1 - _START_UP) * spans[0]) | (before <= most_before)
    # A cache of random keys ends in a few lucky rises, after many more.
    onset &= (rises >= _MANY_RISES) | (2 * rises >= rises[0])
    is_jump = (first_rise > 4 * gains / np.maximum(rises, 1)) & (
        first_rise * spans > 4 * gains * np.append(np.diff(turns), 1)
    )
    enough = (spans >= FEWEST_TURNS) & (gains >= least) & (rises >= _FEWEST_RISES)
    could: NDArray[np.bool_] = enough & even & keeps_pace & onset & (first_rise > 0) & ~is_jump
    return could


def _is_still_rising(turns: Floats, floor: Floats) -> bool:
    rose_at = turns[1:][np.diff(floor) > 0]
    return bool(turns[-1] - rose_at[-1] <= 2 * np.quantile(np.diff(rose_at), 0.75))
