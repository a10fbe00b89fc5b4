"""Finds the host interval that a shorter one lies in."""

import numpy as np

from rankscope.core.model.tables import UNKNOWN, Rows

_NEVER = np.iinfo(np.int64).max


def innermost_around(outer: Rows, inner: Rows) -> Rows:
    """For each row of `inner`, the innermost row of `outer` on its thread that it lies in.

    It goes by the middle of each, because the two may come from clocks that differ a little.
    """
    middles = inner["start"] + np.maximum(inner["end"] - inner["start"], 0) // 2
    around = np.full(len(inner), UNKNOWN, np.int64)
    for thread in np.intersect1d(inner["thread"], outer["thread"]).tolist():
        rows = np.flatnonzero(outer["thread"] == thread)
        rows = rows[np.argsort(outer["start"][rows], kind="stable")]
        ends = np.where(outer["end"][rows] == UNKNOWN, _NEVER, outer["end"][rows])
        on_thread = inner["thread"] == thread
        around[on_thread] = np.append(rows, UNKNOWN)[
            _at(outer["start"][rows], ends, middles[on_thread])
        ]
    return around


def _at(starts: Rows, ends: Rows, times: Rows) -> Rows:
    """Where n intervals are open, the innermost is the last that began as the nth."""
    count, ordered_ends = len(starts), np.sort(ends)
    # An empty interval ends as it begins, and would count against its own depth.
    depths = np.arange(1, count + 1) - np.searchsorted(ordered_ends, starts, "right")
    depths = np.where(ends > starts, np.maximum(depths, 0), 0)
    keys = np.sort(depths * count + np.arange(count))
    begun = np.searchsorted(starts, times, "right")
    open_then = begun - np.searchsorted(ordered_ends, times, "right")
    candidates = keys[np.searchsorted(keys, open_then * count + begun) - 1] % count
    return np.where((starts[candidates] <= times) & (times < ends[candidates]), candidates, UNKNOWN)
