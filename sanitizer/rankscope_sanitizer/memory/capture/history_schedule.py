"""Decides when the CUDA allocator keeps a stack for each block, which slows every allocation."""

import collections
import itertools
import time

_LEAST_RISE_BYTES = 64 << 10
_BLOCK = 5
"""Three blocks of noise lie each above the one before in 1 of 756,756 cases."""
_SCALES = 6
_MOST_PERIODS = 4
_MOST_SAMPLES = 48
_LEAST_SAMPLES = 6
_LONGEST_PERIOD_S = 60.0


class SteadyGrowth:
    """New highs prove nothing where batches vary in size. A leak raises the lows as well.

    Each scale holds the lows of the one below, so a slow leak shows through any noise in the end.
    """

    def __init__(self) -> None:
        self._recent = [collections.deque[int](maxlen=3 * _BLOCK) for _ in range(_SCALES)]
        self._count = 0

    def see(self, level: int) -> bool:
        """Whether this sample shows growth."""
        self._count += 1
        is_growing = False
        for scale, recent in enumerate(self._recent):
            recent.append(level)
            is_growing |= _rises(list(recent))
            if self._count % _BLOCK ** (scale + 1):
                break
            level = min(list(recent)[-_BLOCK:])
        return is_growing


def _rises(levels: list[int]) -> bool:
    if len(levels) < 3 * _BLOCK:
        return False
    blocks = [levels[start : start + _BLOCK] for start in range(0, len(levels), _BLOCK)]
    pairs = itertools.pairwise(blocks)
    is_ordered = all(max(earlier) < min(later) for earlier, later in pairs)
    return is_ordered and min(blocks[-1]) - min(blocks[0]) >= _LEAST_RISE_BYTES


class HistorySchedule:
    """A few short periods in a run, each after the growth has doubled."""

    def __init__(self) -> None:
        self._growth = SteadyGrowth()
        self._lowest: int | None = None
        self._periods = self._samples = self._gain_for_next = 0
        self._ends_at: float | None = None

    def is_on_after(self, level: int) -> bool:
        self._lowest = level if self._lowest is None else min(self._lowest, level)
        gain = level - self._lowest
        is_growing = self._growth.see(level)
        if self._ends_at is not None:
            self._samples += 1
            is_late = self._samples >= _LEAST_SAMPLES and time.monotonic() >= self._ends_at
            if is_late or self._samples >= _MOST_SAMPLES:
                self._ends_at, self._gain_for_next = None, 2 * gain
        elif is_growing and gain >= self._gain_for_next and self._periods < _MOST_PERIODS:
            self._periods += 1
            self._samples, self._ends_at = 0, time.monotonic() + _LONGEST_PERIOD_S
        return self._ends_at is not None
