"""The first point at which ranks disagree, and which of them is to blame for it."""

import enum
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

from rankscope.core.model.run import Rank, Run
from rankscope_flight_recorder.verdict import tie_breaks

_COLLECTIVES_THAT_IT_SPOILS = 64


class Aspect(enum.Enum):
    OPERATION = "operation"
    DTYPE = "dtype"
    SIZE = "size"
    SHAPE = "shape"
    REDUCE_OP = "reduce op"
    ROOT = "root"
    SPLITS = "splits"
    CALL_SITE = "call site"


@dataclass(frozen=True)
class Divergence:
    group: int
    seq: int
    aspect: Aspect
    row_of: dict[int, int]
    """For each rank involved, the row in its `collectives`."""
    culprits: tuple[int, ...]
    suspects: tuple[int, ...]
    agreed_before: int
    reason: str = ""
    """What decided, if not a majority."""
    detail: str = ""

    @property
    def blamed(self) -> tuple[int, ...]:
        return self.culprits or self.suspects

    def still_holds(self, rank: Rank) -> bool:
        """Whether the rank did not get far beyond it, and so owes its fate to it."""
        row = self.row_of.get(rank.number)
        return row is not None and len(rank.collectives) - row <= _COLLECTIVES_THAT_IT_SPOILS

    def row(self, run: Run, rank: int) -> Any:
        return run.ranks[rank].collectives[self.row_of[rank]]


def judge(
    run: Run, value_of: Mapping[int, Hashable], row_of: Mapping[int, int], unseen: int
) -> tuple[tuple[int, ...], tuple[int, ...], str]:
    """Culprits, suspects, and what broke a tie. `unseen` members could be on any side."""
    ranks_with: dict[Hashable, list[int]] = {}
    for number, value in value_of.items():
        ranks_with.setdefault(value, []).append(number)
    largest, second, *rest = sorted(ranks_with.values(), key=len, reverse=True)
    minority = tuple(sorted(number for side in (second, *rest) for number in side))
    if len(largest) > len(second) + unseen:
        return minority, (), ""
    blame = tie_breaks.break_tie(run, {number: row_of[number] for number in value_of})
    # That decides only if the rest are exactly one side.
    cleared = value_of.keys() - set(blame.culprits)
    if any(set(side) == cleared for side in ranks_with.values()):
        return blame.culprits, (), blame.reason
    return (), minority if len(largest) > len(second) else tuple(sorted(value_of)), ""
