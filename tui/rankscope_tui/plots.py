"""Curves in block characters. A column shows the highest value in it, so no peak is lost."""

from typing import NamedTuple

import numpy as np
from rich.text import Text

from rankscope.core.model.tables import UNKNOWN, Rows
from rankscope_sanitizer.memory.overview import Curve

_BLOCKS = " ▁▂▃▄▅▆▇█"
_RESOLUTION = 1024


class Profile(NamedTuple):
    """A curve at a fixed number of evenly spaced times."""

    name: str
    in_bytes: bool
    values: Rows
    steps: Rows
    length_ns: int
    last: int

    def columns(self, count: int) -> Rows:
        starts = np.arange(count) * len(self.values) // count
        found: Rows = np.maximum.reduceat(self.values, starts)
        return found


def profile_of(curve: Curve) -> Profile:
    times = curve.times - curve.times[0]
    if curve.times[0] == UNKNOWN or times[-1] <= 0:
        times = np.arange(len(times))
        length = 0
    else:
        length = int(times[-1])
    edges = np.linspace(0, times[-1], _RESOLUTION, endpoint=False).astype(np.int64)
    firsts = np.maximum(times.searchsorted(edges, "right") - 1, 0)
    values = np.maximum.reduceat(curve.values, firsts)
    values[:-1] = np.maximum(values[:-1], curve.values[firsts[1:]])
    values[0] = curve.values[: firsts[1] + 1].max()
    steps = np.append(curve.steps[firsts][:-1], curve.steps[-1])
    return Profile(curve.name, curve.in_bytes, values, steps, length, int(curve.values[-1]))


def area(profile: Profile, top: int, width: int, height: int, style: str) -> list[Text]:
    """From 0 at the bottom to `top`."""
    eighths = np.ceil(profile.columns(width) / max(top, 1) * height * 8).astype(int)
    levels = (np.clip(eighths - 8 * row, 0, 8).tolist() for row in reversed(range(height)))
    return [Text("".join(_BLOCKS[level] for level in row), style) for row in levels]
