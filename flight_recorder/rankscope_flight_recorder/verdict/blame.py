"""Who is to blame for calls that do not fit together: one vote, and then history."""

import enum
import itertools
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from rankscope.core.model.collectives import POINT_TO_POINT
from rankscope.core.model.finding import ranks_of
from rankscope.core.model.lookalikes import with_lookalikes
from rankscope.core.model.run import Rank, Run
from rankscope.core.model.tables import Rows
from rankscope.core.model.vote import Vote, vote
from rankscope_flight_recorder.verdict.history import who_departed

_MOST_WITNESSES = 64


class Ground(enum.Enum):
    NONE = "none"
    MAJORITY = "majority"
    HISTORY = "history"
    SISTER_GROUPS = "sister groups"


class Blame(NamedTuple):
    culprits: tuple[int, ...] = ()
    suspects: tuple[int, ...] = ()
    ground: Ground = Ground.NONE

    @property
    def blamed(self) -> tuple[int, ...]:
        return self.culprits or self.suspects

    @classmethod
    def of_vote(cls, outcome: Vote) -> "Blame":
        ground = Ground.MAJORITY if outcome.is_decisive else Ground.NONE
        return cls(outcome.culprits, outcome.suspects, ground)

    @classmethod
    def on(cls, ranks: Iterable[int], *, is_proven: bool) -> "Blame":
        return cls(culprits=ranks_of(ranks)) if is_proven else cls(suspects=ranks_of(ranks))


def vote_in_group(run: Run, group: int, seq: int, value_of: Mapping[int, Hashable]) -> Vote:
    """On its collective `seq`. Members with no value, and no witness that has one, are unseen."""
    alike = run.lookalikes.at(group, seq, value_of)
    unseen = len(run.groups[group].members) - len(with_lookalikes(value_of, alike))
    return vote(value_of, max(0, unseen), alike)


def judge(
    run: Run, value_of: Mapping[int, Hashable], row_of: Mapping[int, int], group: int, seq: int
) -> Blame:
    """The ranks' calls at these rows should have one value."""
    outcome = vote_in_group(run, group, seq, value_of)
    if outcome.is_decisive:
        return Blame.of_vote(outcome)
    blame = break_tie(run, {number: row_of[number] for number in value_of})
    # That decides only if the rest are exactly one side.
    cleared = ranks_of(value_of.keys() - set(blame.culprits))
    return blame if cleared in outcome.sides else Blame.of_vote(outcome)


def break_tie(run: Run, row_of: Mapping[int, int]) -> Blame:
    """Between ranks whose calls at these rows conflict. If nothing does, all are suspects."""
    if departed := who_departed(run, row_of):
        return Blame(departed, ground=Ground.HISTORY)
    calls = [run.ranks[number].collective(row) for number, row in row_of.items()]
    is_message = any(call["op"] in POINT_TO_POINT for call in calls)  # whose ends differ by design
    is_one_group = len({call["group"] for call in calls}) == 1
    if is_one_group and not is_message and (alone := _without_witnesses(run, row_of)):
        return Blame(alone, ground=Ground.SISTER_GROUPS)
    return Blame(suspects=ranks_of(row_of))


def _without_witnesses(run: Run, row_of: Mapping[int, int]) -> tuple[int, ...]:
    """A group of two has no majority, but the ranks of its sister groups run the same code."""
    outside = (rank for rank in run if rank.number not in row_of)
    others = list(itertools.islice(outside, _MOST_WITNESSES))
    if len(row_of) > len(others) or 0 in row_of.values():
        return ()
    witnesses = {
        number: sum(_did_the_same(other, run.ranks[number], row) for other in others)
        for number, row in row_of.items()
    }
    if 1 in witnesses.values() or not any(witnesses.values()):
        return ()
    return ranks_of(number for number, count in witnesses.items() if not count)


def _did_the_same(witness: Rank, rank: Rank, row: int) -> bool:
    """Whether it made that call in that step, after the same call as the rank."""
    before, call = rank.collectives[row - 1 : row + 1]
    rows: Rows = witness.collectives
    same = np.ones(max(len(rows) - 1, 0), bool)
    for name in ("stack", "op", "call", "step"):
        same &= rows[name][1:] == call[name]
    return bool(call["stack"] and (same & (rows["stack"][:-1] == before["stack"])).any())
