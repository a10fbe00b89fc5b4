"""Lines the ranks' collectives up by group and sequence number."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rankscope._native import rings
from rankscope.core.model.collectives import CollectiveFlag
from rankscope.core.model.columns import is_message
from rankscope.core.model.outline import TIMES
from rankscope.core.model.run import Rank, Run
from rankscope.core.model.tables import COLLECTIVES, UNKNOWN, Rows

ABSENT = -1
_MOST_FOR_SHORT_INDEXES = 30_000


@dataclass(frozen=True)
class LinedUp:
    """One group as a matrix, with a row for each rank and a column for each sequence number."""

    group: int
    ranks: list[Rank]
    """The members that have any collective in it."""
    seqs: NDArray[np.int64]
    rows: Rows
    """Indexes into each rank's `collectives`. ABSENT: never issued, or no longer in the input."""

    def column(self, name: str, positions: slice | NDArray[Any] = slice(None)) -> Rows:
        """That field of each collective, or UNKNOWN where it is absent."""
        indexes = self.rows[:, positions]
        values = np.empty(indexes.shape, np.promote_types(COLLECTIVES.dtype[name], np.int8))
        for target, rank, chosen in zip(values, self.ranks, indexes, strict=True):
            if name in TIMES:
                target[:] = rank.collectives[name][chosen]
            else:
                target[:] = rank.outline.column(name, chosen)
        values[indexes == ABSENT] = UNKNOWN
        return values

    def is_unanimous(self, names: tuple[str, ...]) -> bool:
        """Whether all ranks agree on these fields, wherever they have a collective."""
        numbers: dict[tuple[int, ...], int] = {}
        agreed = np.full(len(self.seqs), UNKNOWN, np.int32)
        for rank, rows in zip(self.ranks, self.rows, strict=True):
            outline = rank.outline
            kinds = zip(*(outline.kinds[name].tolist() for name in names), strict=True)
            values = [numbers.setdefault(kind, len(numbers)) for kind in kinds]
            if not rings.agree(agreed, rows, outline.kind_of, values):
                return False
        return True

    def on_all(self, test: Callable[[Rows], Rows], positions: Rows) -> Rows:
        """The positions at which every rank has a collective whose kind passes the test."""
        for rank, rows in zip(self.ranks, self.rows, strict=True):
            outline, indexes = rank.outline, rows[positions]
            positions = positions[test(outline.kinds)[outline.kind_of[indexes]] & (indexes >= 0)]
        return positions

    def at(self, position: int) -> dict[int, Any]:
        """The collective at one position, for each rank that has it."""
        return {
            rank.number: rank.collective(index)
            for rank, index in zip(self.ranks, self.rows[:, position].tolist(), strict=True)
            if index != ABSENT
        }

    def position_of(self, seq: int) -> int | None:
        position = int(np.searchsorted(self.seqs, seq))
        return position if position < len(self.seqs) and self.seqs[position] == seq else None


def line_up(run: Run) -> dict[int, LinedUp]:
    """Each group that can be compared, by index in `Run.groups`, without sends and receives."""
    return run.once(_line_up)


class _Member(NamedTuple):
    rank: Rank
    indexes: Rows
    seqs: Rows | range


def _line_up(run: Run) -> dict[int, LinedUp]:
    members: dict[int, list[_Member]] = {}
    for rank in run:
        for group, member in _memberships(run, rank):
            members.setdefault(group, []).append(member)
    return {group: _matrix(group, members.pop(group)) for group in sorted(members)}


def _memberships(run: Run, rank: Rank) -> Iterator[tuple[int, _Member]]:
    outline = rank.outline
    kinds = outline.kinds
    is_numbered = ~is_message(kinds) & (kinds["flags"] & CollectiveFlag.CAPTURED.value == 0)
    for group, indexes, seqs in outline.by_group(is_numbered):
        first = run.groups[group].comparable_from
        if first is None:
            continue
        if len(outline) <= _MOST_FOR_SHORT_INDEXES:
            indexes = indexes.astype(np.int16)
        if seqs[0] > first and (seqs[1:] - seqs[:-1] == 1).all():
            yield group, _Member(rank, indexes, range(seqs[0], seqs[0] + len(seqs)))
        elif (is_comparable := seqs > first).any():
            yield group, _Member(rank, indexes[is_comparable], seqs[is_comparable])


def _matrix(group: int, members: list[_Member]) -> LinedUp:
    seqs = _union([member.seqs for member in members])
    index_type = np.result_type(*{member.indexes.dtype for member in members})
    rows = np.full((len(members), len(seqs)), ABSENT, index_type)
    for target, member in zip(rows, members, strict=True):
        if isinstance(member.seqs, range):
            first = seqs.searchsorted(member.seqs.start)
            target[first : first + len(member.seqs)] = member.indexes
        else:
            target[seqs.searchsorted(member.seqs)] = member.indexes
    return LinedUp(group, [member.rank for member in members], seqs, rows)


def _union(numberings: list[Rows | range]) -> NDArray[np.int64]:
    ranges = {seqs for seqs in numberings if isinstance(seqs, range)}
    parts, covered_until = [], 0
    for seqs in sorted(ranges, key=lambda seqs: seqs.start):
        parts.append(np.arange(max(seqs.start, covered_until), seqs.stop))
        covered_until = max(covered_until, seqs.stop)
    union = np.concatenate([np.zeros(0, np.int64), *parts])
    for listed in numberings:
        if not isinstance(listed, range) and not np.array_equal(listed, union):
            union = np.union1d(union, listed)
    return union
