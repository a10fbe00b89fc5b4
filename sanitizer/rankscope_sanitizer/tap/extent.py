"""The bytes that a tensor covers."""

import enum
from typing import NamedTuple

_MOST_RUNS_TO_COMPARE = 4096


class Overlap(enum.IntEnum):
    NONE = 0
    POSSIBLE = 1
    """Their ranges overlap, and they have too many strides to tell whether their elements do."""
    CERTAIN = 2


class Extent(NamedTuple):
    """Runs of `run` bytes from `start` to `end`, repeated along `axes` of (count, stride)."""

    storage: int
    base: int
    storage_bytes: int
    start: int
    end: int
    run: int
    axes: tuple[tuple[int, int], ...] = ()
    device: int | None = None

    def overlap(self, other: "Extent") -> Overlap:
        if self.end <= other.start or other.end <= self.start:
            return Overlap.NONE
        if self.start == other.start or self.covers(other) or other.covers(self):
            return Overlap.CERTAIN
        if self._interleaves(other):
            return Overlap.NONE
        mine, theirs = self._runs(), other._runs()
        if not mine or not theirs:
            return Overlap.POSSIBLE
        reached = [0, 0]
        for start, side in sorted([(at, 0) for at in mine] + [(at, 1) for at in theirs]):
            if start < reached[1 - side]:
                return Overlap.CERTAIN
            reached[side] = start + (self, other)[side].run
        return Overlap.NONE

    def covers(self, other: "Extent") -> bool:
        if self.axes:
            return self[3:7] == other[3:7]
        return self.start <= other.start and other.end <= self.end

    def _interleaves(self, other: "Extent") -> bool:
        """They are different columns of the same rows, however many rows there are."""
        strides = [stride for _, stride in self.axes + other.axes]
        for row in strides if self.axes and other.axes else ():
            shift = (other.start - self.start) % row
            if self._width_in(row) <= shift and shift + other._width_in(row) <= row:
                return True
        return False

    def _width_in(self, row: int) -> int:
        return self.run + sum((count - 1) * stride for count, stride in self.axes if stride % row)

    def _runs(self) -> list[int]:
        """None at all if there are too many."""
        starts = [self.start]
        for count, stride in self.axes:
            if len(starts) * count > _MOST_RUNS_TO_COMPARE:
                return []
            starts = [start + index * stride for index in range(count) for start in starts]
        return starts
