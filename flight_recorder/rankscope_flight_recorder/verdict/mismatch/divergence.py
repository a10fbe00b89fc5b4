"""The first point at which ranks disagree, and which of them is to blame for it."""

import enum
from dataclasses import dataclass
from typing import Any, NamedTuple

from rankscope.core.model.collectives import OPEN_STATES
from rankscope.core.model.run import Rank, Run
from rankscope_flight_recorder.verdict.blame import Blame

_COLLECTIVES_THAT_IT_SPOILS = 64


@dataclass(frozen=True, eq=False)
class Disagreement:
    """On any item in the ranks' sequences: a call, the making of a group, or the end."""

    blame: Blame


class Aspect(enum.Enum):
    OPERATION = "operation"
    DTYPE = "dtype"
    SIZE = "size"
    SHAPE = "shape"
    REDUCE_OP = "reduce op"
    ROOT = "root"
    SPLITS = "splits"
    CALL_SITE = "call site"


class WrongSplit(NamedTuple):
    sender: int
    receiver: int
    sent: int
    expected: int


@dataclass(frozen=True, eq=False)
class Divergence(Disagreement):
    """On a collective or a message."""

    group: int
    seq: int
    aspect: Aspect
    row_of: dict[int, int]
    """For each rank involved, the row in its `collectives`."""
    agreed_before: int
    wrong_split: WrongSplit | None = None

    def still_holds(self, rank: Rank) -> bool:
        """Whether the rank did not get far beyond it, and so owes its fate to it."""
        row = self.row_of.get(rank.number)
        if row is None:
            return False
        # A host can be far ahead of a device that never got past it.
        is_open = rank.outline.kind(row)["state"] in OPEN_STATES
        return is_open or len(rank.outline) - row <= _COLLECTIVES_THAT_IT_SPOILS

    def row(self, run: Run, rank: int) -> Any:
        return run.ranks[rank].collective(self.row_of[rank])
