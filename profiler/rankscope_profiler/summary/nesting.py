"""The call tree of a rank's operators, a block at a time so that memory stays bounded."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from rankscope.core.model.columns import grouped, lengths, of_kind, sums
from rankscope.core.model.tables import UNKNOWN, Rows, SpanKind

_BLOCK = 1 << 18
_DEEPEST = 200


@dataclass(frozen=True)
class CallTree:
    """Calls on one thread, each before the calls within it."""

    indexes: Rows
    rows: Rows
    parents: Rows

    def self_times(self) -> Rows:
        times = lengths(self.rows)
        result: Rows = np.maximum(times - sums(self.parents, times, len(times)), 0)
        return result

    def with_descendants(self, values: Rows) -> Rows:
        reached = np.append(0, np.cumsum(values))
        positions = np.arange(len(values))
        stops = np.maximum(np.searchsorted(self.rows["start"], self.rows["end"]), positions + 1)
        result: Rows = reached[stops] - reached[positions]
        return result

    def is_outermost(self, keys: Rows) -> Rows:
        """Whether no call around each has its key. A recursive call must not count twice."""
        result = np.ones(len(keys), bool)
        asked, above = np.arange(len(keys)), self.parents
        for _ in range(_DEEPEST):
            asked, above = asked[above != UNKNOWN], above[above != UNKNOWN]
            if not len(asked):
                break
            result[asked[keys[above] == keys[asked]]] = False
            above = self.parents[above]
        return result

    def inherited(self, values: Rows) -> Rows:
        """Each 0 becomes the value of the nearest call around it that has one."""
        source = np.where(
            (values == 0) & (self.parents != UNKNOWN), self.parents, np.arange(len(values))
        )
        while not np.array_equal(further := source[source], source):
            source = further
        result: Rows = values[source]
        return result


def call_trees(operators: Rows, block_size: int = _BLOCK) -> Iterator[CallTree]:
    first = 0
    while first < len(operators):
        stop = _block_end(operators, first, block_size)
        block = operators[first:stop]
        calls = np.flatnonzero(_is_call(block))
        for indexes in grouped(block["thread"][calls]):
            indexes = calls[indexes]
            indexes = indexes[np.lexsort((-block["end"][indexes], block["start"][indexes]))]
            rows = block.take(indexes)
            yield CallTree(first + indexes, rows, parents_of(rows["end"].copy()))
        first = stop


def _is_call(rows: Rows) -> Rows:
    result: Rows = of_kind(rows, SpanKind.OPERATOR, SpanKind.BACKWARD, SpanKind.RUNTIME)
    result &= (rows["start"] >= 0) & (rows["end"] >= rows["start"])
    return result


def _block_end(operators: Rows, first: int, size: int) -> int:
    """A row at which no earlier call is still open."""
    while first + size < len(operators):
        block = operators[first : first + size]
        reach = np.maximum.accumulate(np.where(_is_call(block), block["end"], 0))
        if len(cuts := np.flatnonzero(block["start"][1:] > reach[:-1])):
            return first + int(cuts[-1]) + 1
        size *= 2
    return len(operators)


def parents_of(ends: Rows) -> Rows:
    """The nearest earlier call that ends no sooner. Calls jump along each other's guesses."""
    parents = np.arange(-1, len(ends) - 1)
    unsure = np.arange(1, len(ends))
    while len(
        unsure := unsure[(parents[unsure] != UNKNOWN) & (ends[parents[unsure]] < ends[unsure])]
    ):
        parents[unsure] = parents[parents[unsure]]
    return parents
