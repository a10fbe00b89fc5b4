"""A rank's memory: its curves, its peaks, and the lines that hold it."""

from typing import NamedTuple

import numpy as np

from rankscope.core.model.run import Rank, Run
from rankscope.core.model.tables import UNKNOWN, Rows
from rankscope.core.text import byte_size
from rankscope_profiler.summary.peak_memory import Peak, peaks_of
from rankscope_sanitizer.memory.curves import Curve
from rankscope_sanitizer.memory.holders import HoldingLine
from rankscope_sanitizer.memory.overview import memory_overview
from rankscope_tui.plots import Series, column_edges, column_of


class MemoryCurve:
    """Over time, or over its points where the input has no times."""

    def __init__(self, curve: Curve) -> None:
        self.name, self.last = curve.name, int(curve.values[-1])
        self.peak, self._in_bytes = int(curve.values.max()), curve.in_bytes
        is_timed = curve.times[0] != UNKNOWN and curve.times[-1] > curve.times[0]
        self.length_ns = int(curve.times[-1] - curve.times[0]) if is_timed else 0
        places = curve.times - curve.times[0] if is_timed else np.arange(len(curve.times))
        self._series, self._steps = Series(places, curve.values), np.maximum.accumulate(curve.steps)

    def amount(self, value: float) -> str:
        return byte_size(value) if self._in_bytes else f"{value:,.0f}"

    def columns(self, count: int) -> Rows:
        return self._series.columns(self._edges(count))

    def steps(self, count: int) -> Rows:
        """The step that each column has reached at its end."""
        following = self._series.places.searchsorted(self._edges(count)[1:])
        reached: Rows = self._steps[following.clip(1) - 1]
        return reached

    def at_step(self, step: int, count: int) -> tuple[int, float] | None:
        """The column and the value of the first reading in that step or after it."""
        if not self._steps[0] - 1 <= step <= self._steps[-1]:
            return None
        index = int(self._steps.searchsorted(step))
        column = column_of(self._edges(count), self._series.places[index])
        return column, float(self._series.values[index])

    def _edges(self, count: int) -> Rows:
        return column_edges(0, int(self._series.places[-1]) + 1, count)


class RankMemory(NamedTuple):
    number: int
    curves: dict[str, MemoryCurve]
    lines: tuple[HoldingLine, ...]
    moment: str
    peaks: list[Peak]


def rank_memory(run: Run, rank: Rank) -> RankMemory:
    overview = memory_overview(run, rank)
    curves = {curve.name: MemoryCurve(curve) for curve in overview.curves if len(curve.values) > 1}
    return RankMemory(rank.number, curves, overview.lines, overview.moment, peaks_of(run, rank))
