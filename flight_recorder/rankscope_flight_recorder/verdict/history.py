"""Where a majority cannot decide, the rank that changed its order of calls is the one to blame."""

import enum
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from rankscope.core.model.run import Rank, Run
from rankscope.core.model.tables import Rows

_LONGEST_CONTEXT = 512
_MOST_ROWS_REMEMBERED = 8192
_MOST_ROWS_OF_A_STEP = 512
_STEPS_THAT_FORM_A_HABIT = 3  # the first differs from the others, as DDP rebuilds its buckets
_MOST_STEPS_BACK = 2  # a receive may have been open since the job began
_CALL_SITE = ("stack", "op", "group")
_WITH_ARGUMENTS = (*_CALL_SITE, "peer", "call")
_WITH_TAG = (*_WITH_ARGUMENTS, "tag")


class Habit(enum.Enum):
    KEPT = "kept"
    BROKEN = "broken"
    NONE = "none"
    """It has not been in this situation before, or did various things in it."""


class Departure(NamedTuple):
    """Rows of a rank's `collectives`: what it did, and what it used to do at that point."""

    row: int
    usual: int


def who_departed(run: Run, row_of: Mapping[int, int]) -> tuple[int, ...]:
    """Of ranks at the given rows, those that broke a habit, if all the others kept theirs."""
    histories = {number: History(run.ranks[number], row) for number, row in row_of.items()}
    for columns in (_CALL_SITE, _WITH_ARGUMENTS, _WITH_TAG):
        habits = {number: history.habit(columns) for number, history in histories.items()}
        if departed := _the_broken(habits):
            return departed
        if set(habits.values()) != {Habit.KEPT}:
            break
    # Calls that look alike hide a slip for a while, and then each rank seems true to its habit.
    return _the_broken(
        {number: history.habit_in_its_step() for number, history in histories.items()}
    )


def _the_broken(habits: Mapping[int, Habit]) -> tuple[int, ...]:
    if set(habits.values()) != {Habit.KEPT, Habit.BROKEN}:
        return ()
    return tuple(sorted(number for number, habit in habits.items() if habit is Habit.BROKEN))


class History:
    """One of a rank's calls, and those before it in its step, against its earlier calls."""

    def __init__(self, rank: Rank, row: int, since_step: int | None = None) -> None:
        """With `since_step`, the calls of the steps from that one on count as of its step."""
        self._offset = max(0, row - _MOST_ROWS_REMEMBERED)
        self._rows = rows = rank.collectives[self._offset : row + 1]
        self._last = len(rows) - 1
        step = rows["step"][-1]
        earliest = max(step - _MOST_STEPS_BACK, _STEPS_THAT_FORM_A_HABIT)
        first = step if since_step is None else min(max(since_step, earliest), step)
        is_in_step = (rows["step"] >= first) & (rows["step"] <= step)
        in_step = int(is_in_step.sum()) if step >= _STEPS_THAT_FORM_A_HABIT else 1
        self._usual = dict(_usual_rows(rows, min(in_step, _MOST_ROWS_OF_A_STEP)))

    def habit(self, columns: tuple[str, ...] = _CALL_SITE) -> Habit:
        return self._habit_at(self._last, columns)

    def habit_in_its_step(self) -> Habit:
        habits = {self._habit_at(row, _CALL_SITE) for row in self._usual}
        return next(habit for habit in (Habit.BROKEN, Habit.NONE, Habit.KEPT) if habit in habits)

    def departure(self) -> Departure | None:
        """The first in its step."""
        checks: list[tuple[int, tuple[str, ...]]] = [(row, _CALL_SITE) for row in self._usual]
        checks += [(self._last, _WITH_ARGUMENTS), (self._last, _WITH_TAG)]
        for row, columns in checks:
            if self._habit_at(row, columns) is Habit.BROKEN:
                return Departure(self._offset + row, self._offset + int(self._usual[row][-1]))
        return None

    def _habit_at(self, row: int, columns: tuple[str, ...]) -> Habit:
        if not len(usual := self._usual[row]):
            return Habit.NONE
        if _same_as(self._rows, usual, row, columns).any():
            return Habit.KEPT
        # Arguments that differ every time are no habit to break.
        is_steady = columns is _CALL_SITE or _is_steady(self._rows, row, columns)
        return Habit.BROKEN if is_steady else Habit.NONE


def _usual_rows(rows: Rows, count: int) -> Iterator[tuple[int, Rows]]:
    """For each of the last rows, earlier ones that followed the longest like stretch of calls."""
    sites = rows["stack"].astype(np.int64) << 32 | rows["group"].astype(np.int64) << 8 | rows["op"]
    first = len(rows) - count
    # How many calls before each earlier row equal those before the current one.
    alike = np.zeros(len(rows) + 1, np.int16)
    for row in range(max(0, first - _LONGEST_CONTEXT), len(rows)):
        if row >= first:
            lengths = np.minimum(alike[:row], _LONGEST_CONTEXT)
            yield row, np.flatnonzero(lengths == lengths.max(initial=1))
        alike[1 : row + 1] = (alike[:row] + 1) * (sites[:row] == sites[row])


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
