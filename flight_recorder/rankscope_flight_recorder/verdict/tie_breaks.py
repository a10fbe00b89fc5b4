"""Who is to blame for calls that do not fit together, where no majority says."""

import itertools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from rankscope.core.model.collectives import POINT_TO_POINT
from rankscope.core.model.frames import Stack
from rankscope.core.model.run import Rank, Run
from rankscope.core.model.tables import Rows
from rankscope.core.text import name_ranks
from rankscope_flight_recorder.verdict.control_flow import rank_zero_branch
from rankscope_flight_recorder.verdict.history import who_departed

_MOST_WITNESSES = 64


class Blame(NamedTuple):
    culprits: tuple[int, ...] = ()
    reason: str = ""
    """A clause."""


def break_tie(run: Run, row_of: Mapping[int, int]) -> Blame:
    """Between ranks whose calls at these rows conflict."""
    rows = {number: run.ranks[number].collectives[row] for number, row in row_of.items()}
    blame = _by_history(run, row_of)
    # The two ends of a message differ by design, and rank 0 often has a branch of its own for it.
    if blame.culprits or any(row["op"] in POINT_TO_POINT for row in rows.values()):
        return blame
    blame = _by_witnesses(run, row_of)
    stacks = {number: run.stacks[row["stack"]] for number, row in rows.items()}
    return blame if blame.culprits else by_source(run, stacks)


def _by_history(run: Run, row_of: Mapping[int, int]) -> Blame:
    departed = who_departed(run, row_of)
    its = "its" if len(departed) == 1 else "their"
    reason = f"{name_ranks(departed)} broke with {its} own earlier order of calls"
    return Blame(departed, reason) if departed else Blame()


def _by_witnesses(run: Run, row_of: Mapping[int, int]) -> Blame:
    """A group of two has no majority, but the ranks of its sister groups run the same code."""
    outside = (rank for rank in run if rank.number not in row_of)
    others = list(itertools.islice(outside, _MOST_WITNESSES))
    if len(row_of) > len(others) or 0 in row_of.values():
        return Blame()
    alike = {
        number: [one.number for one in others if _did_the_same(one, run.ranks[number], row)]
        for number, row in row_of.items()
    }
    alone = tuple(sorted(number for number, ranks in alike.items() if not ranks))
    rest = [ranks for ranks in alike.values() if ranks]
    if not alone or not rest or min(map(len, rest)) < 2:
        return Blame()
    return Blame(
        alone, f"{name_ranks(rest[0])} did as {name_ranks(alike.keys() - alone)} did at this point"
    )


def _did_the_same(witness: Rank, rank: Rank, row: int) -> bool:
    """Whether it made that call in that step, after the same call as the rank."""
    before, call = rank.collectives[row - 1 : row + 1]
    rows: Rows = witness.collectives
    same = np.ones(max(len(rows) - 1, 0), bool)
    for name in ("stack", "op", "call", "step"):
        same &= rows[name][1:] == call[name]
    return bool(call["stack"] and (same & (rows["stack"][:-1] == before["stack"])).any())


def by_source(run: Run, stacks: Mapping[int, Stack]) -> Blame:
    peers = {stack for number, stack in stacks.items() if number != 0}
    branch = rank_zero_branch(run.ranks[0], stacks[0], peers) if 0 in stacks else None
    if branch is None:
        return Blame()
    return Blame((0,), f"only rank 0 takes the branch at {branch.file_name}:{branch.line}")
