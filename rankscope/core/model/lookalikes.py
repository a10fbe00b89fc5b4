"""Ranks whose dumps were not read, because their digests equal that of a rank whose dump was."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

WitnessOf = Mapping[int, int]
"""From a rank that was not read to the rank that speaks for it."""


@dataclass(frozen=True)
class Lookalikes:
    """They stay among the `missing_ranks`, so code that does not ask here errs toward suspects."""

    in_place: WitnessOf = field(default_factory=dict)
    """On the same line, in the same step and kind of wait, though maybe in other groups."""
    in_group: Mapping[int, WitnessOf] = field(default_factory=dict)
    """By index in `Run.groups`: members that made the same calls there, and got as far."""
    compared_until: Mapping[int, int] = field(default_factory=dict)
    """For groups that were still moving, the last sequence number that is known to be alike."""

    def at(self, group: int, seq: int) -> WitnessOf:
        if seq > self.compared_until.get(group, seq):
            return {}
        return self.in_group.get(group, {})


def with_lookalikes(ranks: Iterable[int], witness_of: WitnessOf) -> set[int]:
    witnesses = set(ranks)
    return witnesses | {rank for rank, witness in witness_of.items() if witness in witnesses}
