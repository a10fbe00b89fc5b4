"""Splits a track whose slices partly overlap: viewers would silently change their durations."""

import heapq
from collections.abc import Iterator

import numpy as np

from rankscope.core.model.columns import rows_by_key
from rankscope.core.model.tables import Rows
from rankscope_profiler.export.model import OPEN, Track

DEEPEST = 200  # Perfetto drops what lies below 255 slices
_BLOCK = 1 << 16
_LANES_TRIED_IN_ORDER = 16


def nested_tracks(track: Track) -> Iterator[Track]:
    slices = track.slices.take(np.lexsort((-track.slices["end"], track.slices["start"])))
    # In JSON, Perfetto would put an open slice inside a finished one that begins with it.
    apart = slices["end"] == OPEN
    if apart.any():
        apart &= np.isin(slices["start"], slices["start"][~apart])
    lanes = np.zeros(len(slices), np.int32)
    lanes[~apart] = _lanes(slices["start"][~apart], slices["end"][~apart])
    lanes[apart] = _lanes(slices["start"][apart], slices["end"][apart]) + lanes.max(initial=0) + 1
    for lane, rows in rows_by_key(lanes):
        name = f"{track.name} (overlap {lane})" if lane else track.name
        yield Track(name, slices if len(rows) == len(slices) else slices.take(rows), track.looks)


def _lanes(starts: Rows, stops: Rows) -> Rows:
    """Puts each slice into a lane in which it follows or lies within all others.

    The first lanes are tried in order. Trying thousands would take quadratic time, so of the rest
    only the one last used and the one that is free first are.
    """
    lanes = np.zeros(len(starts), np.int32)
    first_lanes: list[list[int]] = [[] for _ in range(_LANES_TRIED_IN_ORDER)]
    further_lanes = _FurtherLanes()
    for first in range(0, len(starts), _BLOCK):
        block = slice(first, first + _BLOCK)
        intervals = zip(starts[block].tolist(), stops[block].tolist(), strict=True)
        for row, (start, end) in enumerate(intervals, first):
            for lane, open_ends in enumerate(first_lanes):
                if _enter(open_ends, start, end):
                    if lane:
                        lanes[row] = lane
                    break
            else:
                lanes[row] = len(first_lanes) + further_lanes.place(start, end)
    return lanes


class _FurtherLanes:
    def __init__(self) -> None:
        self._free_at: list[tuple[int, int]] = []
        """A heap of each lane's last end, and its number."""
        self._last_used = 0
        self._open_ends: list[int] = []

    def place(self, start: int, end: int) -> int:
        is_inside = bool(self._open_ends) and start < self._open_ends[0]
        if is_inside and _enter(self._open_ends, start, end):
            return self._last_used
        if self._free_at and self._free_at[0][0] <= start:
            self._last_used = heapq.heappop(self._free_at)[1]
        else:
            self._last_used = len(self._free_at)
        heapq.heappush(self._free_at, (end, self._last_used))
        self._open_ends = [end]
        return self._last_used


def _enter(open_ends: list[int], start: int, end: int) -> bool:
    """Adds the slice to a lane, if it fits there."""
    while open_ends and open_ends[-1] <= start:
        open_ends.pop()
    fits = not open_ends or (end <= open_ends[-1] and len(open_ends) < DEEPEST)
    if fits:
        open_ends.append(end)
    return fits
