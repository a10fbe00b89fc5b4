"""Which ranks are the odd ones out, where all should have the same value."""

from collections import Counter
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from rankscope.core.model.lookalikes import WitnessOf


class Vote(NamedTuple):
    sides: tuple[tuple[int, ...], ...]
    """The ranks with each value, sorted. The largest side comes first."""
    is_decisive: bool
    """The largest side would be the largest, whatever the unseen ranks have."""
    is_tie: bool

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
        if not self.is_tie:
            return self.minority
        return tuple(sorted((*self.sides[0], *self.minority)))


def vote(value_of: Mapping[int, Hashable], unseen: int = 0, alike: WitnessOf | None = None) -> Vote:
    """`unseen` more ranks take part, and could be on any side. The `alike` follow their witness."""
    ranks_with: dict[Hashable, list[int]] = {}
    for rank in sorted(value_of):
        ranks_with.setdefault(value_of[rank], []).append(rank)
    followers = Counter((alike or {}).values())
    size_of = {
        tuple(ranks): len(ranks) + sum(followers[rank] for rank in ranks)
        for ranks in ranks_with.values()
    }
    sides = tuple(sorted(size_of, key=size_of.__getitem__, reverse=True))
    if len(sides) < 2:
        return Vote(sides, is_decisive=True, is_tie=False)
    lead = size_of[sides[0]] - size_of[sides[1]]
    return Vote(sides, is_decisive=lead > unseen, is_tie=lead == 0)
