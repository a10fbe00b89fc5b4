"""Where a majority cannot decide, the rank that broke with its own habits is the one to blame."""

import enum
from collections.abc import Mapping

import numpy as np

from rankscope.core.run import Rank, Run
from rankscope.core.tables import Rows

_LONGEST_CONTEXT = 512
_CALL_SITE = ("stack", "op", "group")
_WITH_ARGUMENTS = (*_CALL_SITE, "peer", "call")


class Habit(enum.Enum):
    KEPT = "kept"
    BROKEN = "broken"
    NONE = "none"
    """It has not been in this situation before, or did various things in it."""


def who_departed(run: Run, row_of: Mapping[int, int]) -> tuple[int, ...]:
    """Of ranks at the given rows, those that broke a habit, if all the others kept theirs."""
    for columns in (_CALL_SITE, _WITH_ARGUMENTS):
        habits = {number: habit(run.ranks[number], row, columns) for number, row in row_of.items()}
        if set(habits.values()) == {Habit.KEPT, Habit.BROKEN}:
            return tuple(sorted(number for number, one in habits.items() if one is Habit.BROKEN))
        if set(habits.values()) != {Habit.KEPT}:
            break
    return ()


def habit(rank: Rank, row: int, columns: tuple[str, ...] = _CALL_SITE) -> Habit:
    rows = rank.collectives
    usual = usual_rows(rank, row)
    if not len(usual):
        return Habit.NONE
    same = _same_as(rows, usual, row, columns)
    if same.any():
        return Habit.KEPT
    # Arguments that differ every time are no habit to break.
    is_steady = columns is _CALL_SITE or _is_steady(rows, row, columns)
    return Habit.BROKEN if is_steady else Habit.NONE


def usual_rows(rank: Rank, row: int) -> Rows:
    """The earlier rows that followed the longest stretch of calls like those before `row`."""
    rows = rank.collectives
    candidates, best = np.arange(1, row), np.arange(0)
    for back in range(1, min(row, _LONGEST_CONTEXT) + 1):
        candidates = candidates[candidates >= back]
        candidates = candidates[_same_as(rows, candidates - back, row - back, _CALL_SITE)]
        if not len(candidates):
            break
        best = candidates
    return best


def _is_steady(rows: Rows, row: int, columns: tuple[str, ...]) -> bool:
    """Whether earlier calls from this site repeated their arguments."""
    earlier = np.flatnonzero(_same_as(rows, np.arange(row), row, _CALL_SITE))
    distinct = {
        tuple(values)
        for values in zip(*(rows[name][earlier].tolist() for name in columns), strict=True)
    }
    return len(distinct) * 2 <= len(earlier) or len(distinct) == 1


def _same_as(rows: Rows, indexes: Rows, row: int, columns: tuple[str, ...]) -> Rows:
    same = np.ones(len(indexes), bool)
    for name in columns:
        same &= rows[name][indexes] == rows[name][row]
    return same
