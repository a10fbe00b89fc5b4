"""The stretch of time that is on screen, its ruler, and a lane drawn against it."""

import itertools
import math
from typing import NamedTuple

import numpy as np
from rich.text import Text

from rankscope.core.model.tables import Rows
from rankscope_tui.looks import MUTED, bar, cut_line
from rankscope_tui.models.lanes import Lane
from rankscope_tui.plots import round_number

_SHORTEST_NS = 1000
_TICK_EVERY = 14
_NARROWEST_BAR = 5
_SHADES = " ░▒▓"
_UNITS = ((10**9, "s"), (10**6, "ms"), (10**3, "us"), (1, "ns"))


class Window(NamedTuple):
    start: int
    end: int

    @property
    def length(self) -> int:
        return self.end - self.start

    def edges(self, columns: int) -> Rows:
        step = max(self.length / columns, 1)
        return self.start + (np.arange(columns + 1) * step).astype(np.int64)

    def zoomed(self, factor: float, around: int) -> "Window":
        length = max(round(self.length * factor), _SHORTEST_NS)
        start = around - round((around - self.start) / self.length * length)
        return Window(start, start + length)

    def moved(self, by: int) -> "Window":
        return Window(self.start + by, self.end + by)

    def within(self, whole: "Window") -> "Window":
        length = min(self.length, whole.length)
        start = max(min(self.start, whole.end - length), whole.start)
        return Window(start, start + length)

    def showing(self, time: int) -> "Window":
        inside = self.start <= time < self.end
        return self if inside else self.moved(time - self.start - self.length // 2)


def around(start: int, end: int) -> Window:
    margin = max((end - start) // 8, _SHORTEST_NS // 2)
    return Window(start - margin, end + margin)


def time_label(time: int, resolution: float) -> str:
    size, unit = next((unit for unit in _UNITS if max(time, resolution) >= unit[0]), _UNITS[-1])
    decimals = max(math.ceil(math.log10(size / max(resolution, 1))), 0)
    return f"{time / size:.{decimals}f} {unit}" if time else "0"


def ruler(window: Window, origin: int, columns: int) -> Text:
    step = round_number(max(window.length * _TICK_EVERY / columns, 1))
    line = ""
    for tick in range(-((origin - window.start) // step) * step, window.end - origin, step):
        column = (tick + origin - window.start) * columns // window.length
        label = f"▏{time_label(tick, step)}"
        if column >= len(line) and column + len(label) <= columns:
            line = line.ljust(column) + label
    return Text(line, MUTED)


def lane_line(lane: Lane, edges: Rows, selected: int | None) -> Text:
    """An event with room for a name is a bar. Shorter ones merge into shades, darker if busier."""
    events, shares = lane.columns(edges)
    if (
        selected is not None
        and edges[0] <= lane.start[selected] < edges[-1]
        and selected not in events
    ):
        events[max(int(edges.searchsorted(lane.start[selected], "right")) - 1, 0)] = selected
    lengths, shortest = (
        lane.end[events] - lane.start[events],
        _NARROWEST_BAR * (edges[1] - edges[0]),
    )
    is_short = (lengths < shortest) & (events != selected) & ~lane.is_open[events]
    shades = np.where(events < 0, 0, np.minimum((shares * 3).astype(int), 2) + 1)
    events[is_short] = -1
    cuts = [0, *(np.flatnonzero(np.diff(events)) + 1).tolist(), len(events)]
    line, shaded = Text(), "".join(_SHADES[shade] for shade in shades.tolist())
    for left, right in itertools.pairwise(cuts):
        event = int(events[left])
        if event < 0:
            line.append(shaded[left:right], MUTED)
            continue
        name, category, _ = lane.looks[lane.look[event]]
        if lane.is_open[event]:
            piece = bar(f"{name} (unfinished)", right - left, selected=event == selected)
            piece.style = piece.style if event == selected else "reverse red"
        else:
            name = cut_line(Text(name), right - left - 1).plain if category == "sample" else name
            piece = bar(name, right - left, selected=event == selected, muted=category == "step")
        line.append_text(piece)
    return line
