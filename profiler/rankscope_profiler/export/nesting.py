"""Splits a track whose slices partly overlap: viewers would silently change their durations."""

from collections.abc import Iterator

import numpy as np

from rankscope.core.model.columns import rows_by_key
from rankscope.core.model.tables import Rows
from rankscope_profiler.export.model import OPEN, Track

DEEPEST = 200  # Perfetto drops what lies below 255 slices
_BLOCK = 1 << 16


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
    """Puts each slice into the first lane in which it follows or lies within all others."""
    lanes = np.zeros(len(starts), np.int32)
    open_ends: list[list[int]] = [[]]
    for first in range(0, len(starts), _BLOCK):
        block = slice(first, first + _BLOCK)
        intervals = zip(starts[block].tolist(), stops[block].tolist(), strict=True)
        for row, (start, end) in enumerate(intervals, first):
            for lane, ends in enumerate(open_ends):
                while ends and ends[-1] <= start:
                    ends.pop()
                if not ends or (end <= ends[-1] and len(ends) < DEEPEST):
                    ends.append(end)
                    if lane:
                        lanes[row] = lane
                    break
            else:
                lanes[row] = len(open_ends)
                open_ends.append([end])
    return lanes
