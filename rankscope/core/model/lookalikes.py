"""Ranks whose dumps were not read, because their digests equal that of a rank whose dump was."""

from collections.abc import Hashable, Iterable, Mapping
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
    compared_from: Mapping[tuple[int, int], int] = field(default_factory=dict)
    """By group and witness, the first such number. Its dump may reach further back."""
    controls: WitnessOf = field(default_factory=dict)
    """Ranks that were read though they look like a witness, to show what a digest leaves out."""

    def at(self, group: int, seq: int, value_of: Mapping[int, Hashable]) -> WitnessOf:
        """Those that are known to share their witness's value for this collective."""
        if seq > self.compared_until.get(group, seq):
            return {}
        contradicted = {
            witness
            for control, witness in self.controls.items()
            if control in value_of and value_of[control] != value_of.get(witness)
        }
        return {
            rank: witness
            for rank, witness in self.in_group.get(group, {}).items()
            if witness not in contradicted and seq >= self.compared_from.get((group, witness), seq)
        }


def with_lookalikes(ranks: Iterable[int], witness_of: WitnessOf) -> set[int]:
    witnesses = set(ranks)
    return witnesses | {rank for rank, witness in witness_of.items() if witness in witnesses}
