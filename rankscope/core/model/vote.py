"""Which ranks are the odd ones out, where all should have the same value."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple


class Vote(NamedTuple):
    sides: tuple[tuple[int, ...], ...]
    """The ranks with each value, sorted. The largest side comes first."""
    is_decisive: bool
    """The largest side would be the largest, whatever the unseen ranks have."""

    @property
    def minority(self) -> tuple[int, ...]:
        return tuple(sorted(rank for side in self.sides[1:] for rank in side))

    @property
    def culprits(self) -> tuple[int, ...]:
        return self.minority if self.is_decisive else ()

    @property
    def suspects(self) -> tuple[int, ...]:
        """The minority if unseen ranks could overturn the vote, and all ranks in a tie."""
        if self.is_decisive:
            return ()
        if len(self.sides[0]) > len(self.sides[1]):
            return self.minority
        return tuple(sorted((*self.sides[0], *self.minority)))


def vote(value_of: Mapping[int, Hashable], unseen: int = 0) -> Vote:
    """`unseen` more ranks take part, and could be on any side."""
    ranks_with: dict[Hashable, list[int]] = {}
    for rank in sorted(value_of):
        ranks_with.setdefault(value_of[rank], []).append(rank)
    sides = tuple(sorted(map(tuple, ranks_with.values()), key=len, reverse=True))
    return Vote(sides, len(sides) < 2 or len(sides[0]) > len(sides[1]) + unseen)
