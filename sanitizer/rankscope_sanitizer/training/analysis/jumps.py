"""Tells a jump in a series from its noise.

Each value is measured against the median of those just before it, which takes the trend out. The
other steps around it then say how large such a rise usually gets.
"""

import warnings

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from rankscope.core.model.tables import Rows

_WINDOW, _FEWEST_BEFORE = 16, 8
_NEIGHBOURS, _FEWEST_NEIGHBOURS = 200, 8
_BUILD_UP, AFTERMATH = 2, 16
_NEGLIGIBLE = 0.01
"""Of the series' first level. Near zero, any wiggle is a multiple of the value."""


class Rises:
    def __init__(self, steps: Rows, values: Rows, sizes: Rows) -> None:
        """`values` are NaN where they are not known, and `sizes` are those of the batches."""
        self.values = values = np.where(np.isfinite(values), values, np.nan).astype(np.float64)
        before = _windows(values)
        # Thinned steps lie too far apart to tell a jump from a trend.
        is_near = steps[:, None] - _windows(steps.astype(np.float64)) <= 2 * _WINDOW
        before = np.where(is_near, before, np.nan)
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore", RuntimeWarning)  # about windows with no value
            self.usual: Rows = _medians(before)
            level = np.abs(self.usual) + _NEGLIGIBLE * np.nanmedian(np.abs(values[:_FEWEST_BEFORE]))
            # A loss that can be negative has no natural zero.
            lowest, highest = np.nanmin(before, 1), np.nanmax(before, 1)
            level += np.where(lowest <= 0, highest - lowest, 0)
            self.rises: Rows = (values - self.usual) / level
            # A summed loss grows with its batch, and the mean of a smaller one is noisier.
            growth = np.nan_to_num(
                sizes / _medians(_windows(sizes.astype(np.float64))), nan=1, posinf=1
            )
            self.rises = (self.rises - np.maximum(growth - 1, 0)) * np.minimum(growth, 1 / growth)
        self.rises[
            (np.count_nonzero(~np.isnan(before), 1) < _FEWEST_BEFORE) | np.isinf(self.rises)
        ] = np.nan

    def candidates(self, least: float) -> list[int]:
        """The positions of rises of at least that multiple, which are also recent records."""
        highest = np.fmax.reduce(_windows(self.values)[:, :-_BUILD_UP], 1)
        # A loss that is mostly 0, as with a margin, must get above where it began.
        start = np.fmax.reduce(self.values[:_FEWEST_BEFORE])
        highest = np.where(self.usual == 0, np.fmax(highest, 2 * start), highest)
        positions: list[int] = np.flatnonzero(
            (self.rises >= least) & (self.values > highest)
        ).tolist()
        return positions

    def is_jump(self, position: int, least: float, *, is_expected: bool = False) -> bool:
        """A jump `is_expected` where something else was unusual, and then needs less proof."""
        start = max(position - _NEIGHBOURS, 0)
        earlier = self.rises[start : max(position - _BUILD_UP, 0)]
        others = np.concatenate(
            [earlier, self.rises[position + AFTERMATH : position + _NEIGHBOURS]]
        )
        others = others[~np.isnan(others)]
        rise = self.rises[position]
        if len(others) < _FEWEST_NEIGHBOURS or not rise >= least:
            return False
        if is_expected:
            return bool(rise > 6 * np.quantile(np.abs(others), 0.6))
        # A few neighbours give a poor idea of the tail.
        noise = max(np.quantile(others, 0.95), np.median(np.abs(others))) * (1 + 8 / len(others))
        # The second test is for heavy tails, as of the loss of a small batch.
        return bool(rise > 8 * noise and np.log1p(rise) > 3.2 * np.log1p(noise))


def _windows(values: Rows) -> Rows:
    """For each value, those before it."""
    return sliding_window_view(np.concatenate([np.full(_WINDOW, np.nan), values]), _WINDOW)[:-1]


def _medians(windows: Rows) -> Rows:
    """`nanmedian` is a hundred times slower."""
    ordered = np.sort(windows, 1)
    middles = np.count_nonzero(~np.isnan(ordered), 1) // 2
    medians: Rows = ordered[np.arange(len(ordered)), middles]
    return medians
