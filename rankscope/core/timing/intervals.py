"""Sets of moments, such as "some kernel runs", and their arithmetic."""

from dataclasses import dataclass

import numpy as np

from rankscope.core.model.tables import Rows


@dataclass(frozen=True)
class Intervals:
    """Sorted, disjoint and of positive length."""

    starts: Rows
    ends: Rows

    @staticmethod
    def union(starts: Rows, ends: Rows) -> "Intervals":
        """Takes any intervals. Those with an unknown start or end are left out."""
        real = (ends > starts) & (starts >= 0)
        # Where the n-th end comes before the next start, everything that began has ended.
        starts, ends = np.sort(starts[real], kind="stable"), np.sort(ends[real], kind="stable")
        borders = np.ones(len(starts) + 1, bool)
        borders[1:-1] = starts[1:] > ends[:-1]
        return Intervals(starts[borders[:-1]], ends[borders[1:]])

    @staticmethod
    def of(rows: Rows, chosen: Rows | slice = slice(None)) -> "Intervals":
        return Intervals.union(rows["start"][chosen], rows["end"][chosen])

    def __len__(self) -> int:
        return len(self.starts)

    @property
    def lengths(self) -> Rows:
        found: Rows = self.ends - self.starts
        return found

    @property
    def total(self) -> int:
        return int(self.lengths.sum())

    @property
    def gaps(self) -> "Intervals":
        return Intervals(self.ends[:-1], self.starts[1:])

    def where(self, chosen: Rows) -> "Intervals":
        return Intervals(self.starts[chosen], self.ends[chosen])

    @property
    def span(self) -> int:
        return int(self.ends[-1] - self.starts[0]) if len(self) else 0

    def __or__(self, other: "Intervals") -> "Intervals":
        if not len(self) or not len(other):
            return self if len(self) else other
        return Intervals.union(
            np.append(self.starts, other.starts), np.append(self.ends, other.ends)
        )

    def __and__(self, other: "Intervals") -> "Intervals":
        few, many = sorted((self, other), key=len)
        first = np.searchsorted(many.ends, few.starts, side="right")
        counts = np.searchsorted(many.starts, few.ends) - first
        mine = np.repeat(np.arange(len(few)), counts)
        theirs = np.arange(len(mine)) + (first + counts - np.cumsum(counts))[mine]
        return Intervals(
            np.maximum(few.starts[mine], many.starts[theirs]),
            np.minimum(few.ends[mine], many.ends[theirs]),
        )

    def __sub__(self, other: "Intervals") -> "Intervals":
        return self & ~other if len(other) else self

    def __invert__(self) -> "Intervals":
        found = Intervals(np.append(0, self.ends), np.append(self.starts, np.iinfo(np.int64).max))
        return found if found.ends[0] else found.where(found.ends > 0)

    def within(self, starts: Rows, ends: Rows) -> Rows:
        """How much of each given interval is covered."""
        if not len(self):
            return np.zeros(len(starts), np.int64)
        reached = np.cumsum(self.lengths)

        def before(times: Rows) -> Rows:
            last = np.searchsorted(self.starts, times, side="right") - 1
            return np.where(last < 0, 0, reached[last] - np.maximum(self.ends[last] - times, 0))

        covered: Rows = np.maximum(before(ends) - before(starts), 0)
        return covered

    def contains(self, times: Rows) -> Rows:
        last = np.searchsorted(self.starts, times, side="right") - 1
        found: Rows = times < np.append(self.ends, np.iinfo(np.int64).min)[last]
        return found


NEVER = Intervals(np.zeros(0, np.int64), np.zeros(0, np.int64))


def between(start: int, end: int) -> Intervals:
    return Intervals.union(np.array([start]), np.array([end]))
