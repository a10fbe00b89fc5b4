"""Lines the ranks' collectives up by group and sequence number."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rankscope.core.model.collectives import POINT_TO_POINT, CollectiveFlag
from rankscope.core.model.columns import rows_by_key
from rankscope.core.model.run import Rank, Run
from rankscope.core.model.tables import UNKNOWN, Rows

ABSENT = -1


@dataclass(frozen=True)
class LinedUp:
    """One group as a matrix, with a row for each rank and a column for each sequence number."""

    group: int
    ranks: list[Rank]
    """The members that have any collective in it."""
    seqs: NDArray[np.int64]
    rows: NDArray[np.int32]
    """Indexes into each rank's `collectives`. ABSENT: never issued, or no longer in the input."""

    def column(self, name: str, positions: slice | NDArray[Any] = slice(None)) -> Rows:
        """That field of each collective, or UNKNOWN where it is absent."""
        indexes = self.rows[:, positions]
        field_type = np.promote_types(self.ranks[0].collectives.dtype[name], np.int8)
        values = np.empty(indexes.shape, field_type)
        for target, rank, chosen in zip(values, self.ranks, indexes, strict=True):
            target[:] = rank.collectives[name][chosen]
        values[indexes == ABSENT] = UNKNOWN
        return values

    def at(self, position: int) -> dict[int, Any]:
        """The collective at one position, for each rank that has it."""
        return {
            rank.number: rank.collectives[index]
            for rank, index in zip(self.ranks, self.rows[:, position].tolist(), strict=True)
            if index != ABSENT
        }

    def position_of(self, seq: int) -> int | None:
        position = int(np.searchsorted(self.seqs, seq))
        return position if position < len(self.seqs) and self.seqs[position] == seq else None


def line_up(run: Run) -> dict[int, LinedUp]:
    """Each group that can be compared, by index in `Run.groups`, without sends and receives."""
    return run.once(_line_up)


def _line_up(run: Run) -> dict[int, LinedUp]:
    members: dict[int, list[tuple[Rank, NDArray[np.int32]]]] = {}
    for rank in run:
        for group, indexes in _rows_by_group(run, rank):
            members.setdefault(group, []).append((rank, indexes))
    return {group: _matrix(group, members.pop(group)) for group in sorted(members)}


def _rows_by_group(run: Run, rank: Rank) -> Iterator[tuple[int, NDArray[np.int32]]]:
    rows = rank.collectives
    numbered = ~np.isin(rows["op"], POINT_TO_POINT) & (rows["flags"] & CollectiveFlag.CAPTURED == 0)
    indexes = np.flatnonzero(numbered).astype(np.int32)
    for group, positions in rows_by_key(rows["group"][indexes]):
        part = indexes[positions]
        first = run.groups[group].comparable_from
        if first is not None and len(kept := part[rows["seq"][part] > first]):
            yield group, kept


def _matrix(group: int, members: list[tuple[Rank, NDArray[np.int32]]]) -> LinedUp:
    own_seqs = (rank.collectives["seq"][indexes] for rank, indexes in members)
    seqs = next(own_seqs)
    for more in own_seqs:
        if not np.array_equal(more, seqs):
            seqs = np.union1d(seqs, more)
    seqs = np.unique(seqs)
    rows = np.full((len(members), len(seqs)), ABSENT, np.int32)
    for target, (rank, indexes) in zip(rows, members, strict=True):
        target[np.searchsorted(seqs, rank.collectives["seq"][indexes])] = indexes
    return LinedUp(group, [rank for rank, _ in members], seqs, rows)
