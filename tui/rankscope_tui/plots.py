"""Curves in block characters. A column shows the highest value in it, so no peak is lost."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from rich.text import Text

from rankscope.core.model.tables import Rows
from rankscope_tui.looks import MUTED, concatenated

AXIS_WIDTH = 10

_BLOCKS = " ▁▂▃▄▅▆▇█↑!"
_BEYOND, _NOT_FINITE = 9, 10
_TICK_EVERY = 11
_THINNING = 4
_MOST_DRAWN = 4096


class Series:
    """Values at ascending places. Drawing any stretch of it costs the same however long it is."""

    def __init__(self, places: Rows, values: Rows) -> None:
        self.places = np.asarray(places, np.int64)
        self.values = np.where(np.isfinite(values), values, np.inf)
        self._levels = [(self.places, self.values)]
        while len(self._levels[-1][0]) > _MOST_DRAWN:
            self._levels.append(_peaks(*self._levels[-1]))

    def columns(self, edges: Rows) -> Rows:
        """The highest value from each edge to the next: NaN beyond the ends, inf if not finite.

        A column without a value of its own repeats the one before.
        """
        places, values = self._between(edges[0], edges[-1])
        if not len(values):
            return np.full(len(edges) - 1, np.nan)
        cuts = places.searchsorted(edges)
        highest = np.maximum.reduceat(np.append(values, -np.inf), cuts)[:-1]
        latest = values[np.maximum(places.searchsorted(edges[:-1], "right") - 1, 0)]
        highest = np.where(np.diff(cuts) > 0, highest, latest)
        is_outside = (edges[:-1] > self.places[-1]) | (edges[:-1] < self.places[0])
        return np.where(is_outside & (np.diff(cuts) == 0), np.nan, highest)

    def peak_between(self, first: int, end: int) -> int | None:
        """The place of the highest value from `first` up to `end`."""
        places, values = self._between(first, end)
        inside = np.flatnonzero(places >= first)
        return int(places[inside[values[inside].argmax()]]) if len(inside) else None

    def at(self, place: int) -> float | None:
        index = min(int(self.places.searchsorted(place)), len(self.places) - 1)
        return float(self.values[index]) if self.places[index] == place else None

    def _between(self, first: int, end: int) -> tuple[Rows, Rows]:
        """With the point before `first`, whose value may last into the stretch."""
        for places, values in self._levels:
            low, high = places.searchsorted([first, end]).tolist()
            stretch = places[max(low - 1, 0) : high], values[max(low - 1, 0) : high]
            if high - low <= _MOST_DRAWN:
                break
        return stretch


def _peaks(places: Rows, values: Rows) -> tuple[Rows, Rows]:
    padded = np.append(values, np.full(-len(values) % _THINNING, -np.inf))
    kept = padded.reshape(-1, _THINNING).argmax(1) + np.arange(0, len(values), _THINNING)
    return places[kept], values[kept]


def column_edges(first: int, end: int, count: int) -> Rows:
    """With fewer places than columns, edges repeat and a place is drawn several columns wide."""
    edges: Rows = first + np.arange(count + 1) * (end - first) // count
    return edges


def column_of(edges: Rows, place: int) -> int:
    """Of the columns that show the place, the one in the middle."""
    last = int(edges[:-1].searchsorted(place, "right")) - 1
    return (min(int(edges.searchsorted(place)), last) + last) // 2


class Scale(NamedTuple):
    bottom: float
    top: float
    write: Callable[[float], str]
    is_logarithmic: bool = False

    def shares(self, values: Rows) -> Rows:
        bottom, top = self.bottom, self.top
        if self.is_logarithmic:
            values, bottom, top = np.log(np.maximum(values, bottom)), np.log(bottom), np.log(top)
        shares: Rows = (values - bottom) / (top - bottom or 1)
        return shares

    def label(self, share: float) -> str:
        if self.is_logarithmic:
            return self.write(self.bottom * (self.top / self.bottom) ** share)
        value = self.bottom + share * (self.top - self.bottom)
        return self.write(value) if value else "0"


def bars(values: Rows, scale: Scale, height: int) -> list[str]:
    """`↑` tops a bar that goes beyond the scale, and `!` is a value that is not finite."""
    shares = np.nan_to_num(scale.shares(values), nan=0, posinf=1, neginf=0)
    eighths = np.ceil(shares.clip(0, 1) * height * 8).astype(int)
    eighths = np.maximum(eighths, ~np.isnan(values))
    levels = np.clip(eighths - 8 * np.arange(height)[::-1, None], 0, 8)
    levels[0, shares > 1.001] = _BEYOND
    levels[:, np.isinf(values)] = _NOT_FINITE
    return ["".join([_BLOCKS[level] for level in row]) for row in levels.tolist()]


def chart(values: Rows, scale: Scale, height: int, cursor: int | None = None) -> list[Text]:
    """Bars beside a labelled axis. A label gives the top of its row, and the last its bottom."""
    middle = height // 2
    labels = {height - 1: scale.label(0), 0: scale.label(1)}
    if height > 4:
        labels[middle] = scale.label(1 - middle / height)
    lines = []
    for row, blocks in enumerate(bars(values, scale, height)):
        axis = f"{labels[row]} ┤" if row in labels else "│"
        line = concatenated(
            [Text(axis.rjust(AXIS_WIDTH)[-AXIS_WIDTH:], MUTED), Text(blocks, "blue")]
        )
        if cursor is not None:
            line.stylize("bold yellow", AXIS_WIDTH + cursor, AXIS_WIDTH + cursor + 1)
        lines.append(line)
    return lines


def step_axis(steps: Rows, cursor: int | None = None) -> Text:
    """Round numbers, each at the column in which it lies. `steps` has the first of each column."""
    first, last = max(int(steps[0]), 0), int(steps[-1])
    spacing = max(len(str(last)) + 5, _TICK_EVERY)
    every = round_number(max((last - first) * spacing / len(steps), 1))
    line = ""
    for tick in range(math.ceil(first / every) * every, last + 1, every):
        column = int(steps.searchsorted(tick))
        label = f"┴{tick}"
        if len(line) <= column <= len(steps) - len(label):
            line = line.ljust(column, "─") + label
    line = line.ljust(len(steps), "─")
    parts = [Text("step └".rjust(AXIS_WIDTH) + line[:cursor], MUTED)]
    if cursor is not None:
        # A number with a digit hidden would read as another, so all of it gives way.
        before, after = parts[0].plain, line[cursor + 1 :]
        kept = before.rstrip("0123456789") if line[cursor].isdigit() else before
        rest = after.lstrip("0123456789")
        before, after = kept.ljust(len(before), "─"), rest.rjust(len(after), "─")
        parts = [Text(before, MUTED), Text("▲", "bold yellow"), Text(after, MUTED)]
    return concatenated(parts)


def rank_strip(number: int, values: Rows, scale: Scale, style: str, is_current: bool) -> Text:
    """One rank's curve in one line, below full height, or the rows would run together."""
    name = f"rank {number}" if number < 1000 else str(number)
    blocks = bars(values, scale, 1)[0].replace("█", "▇")
    return Text(f"{'▸' * is_current}{name} ".rjust(AXIS_WIDTH) + blocks, style)


def round_number(least: float) -> int:
    """The first of 1, 2, 5, 10, 20 and so on that is not less."""
    power: int = 10 ** math.floor(math.log10(least))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least)
