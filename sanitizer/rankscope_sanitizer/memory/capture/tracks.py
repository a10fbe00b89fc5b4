"""Keeps the whole run's history of those among many amounts that keep rising or falling."""

import collections
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from rankscope.core.capture.rings import RecordRing
from rankscope_sanitizer.memory.capture.thinning import Thinning

if TYPE_CHECKING:
    from rankscope._native.capture import Recorder

_TRACK_ROWS = 128
_MOVES_TO_EARN_A_TRACK = 3
_LEAD_IN_ROWS = 2 * _MOVES_TO_EARN_A_TRACK + 1


class Amount:
    def __init__(self, first_turn: int) -> None:
        self.now = self.highest = self.rises = self.falls_in_a_row = 0
        self.has_earned_track = False
        self.lead_in = collections.deque([(first_turn, 0)], _LEAD_IN_ROWS)
        """Its latest changes, with which its track will begin."""


class Tracks:
    """Parameters and optimizer state rise once, so they take no room. Turn 0 marks a blank row."""

    def __init__(self, recorder: "Recorder", table: str, key: str, most: int) -> None:
        """`key` is the column that tells the tracks apart, such as "stack:stack"."""
        columns = f"amount:i8,turn:i4,{key}"
        self._ring = RecordRing(recorder, table, columns, most * _TRACK_ROWS, kept=True)
        self._first_rows: dict[int, int] = {}
        self._thinning = Thinning(_TRACK_ROWS - _LEAD_IN_ROWS)
        self._first_turn = self._last_turn = 0
        self.amounts: dict[int, Amount] = {}

    def record_levels(self, turn: int, levels: Mapping[int, int]) -> None:
        """Keys that are left out are at 0."""
        changes = {key: -amount.now for key, amount in self.amounts.items()}
        for key, level in levels.items():
            changes[key] = changes.get(key, 0) + level
        self.record_changes(turn, [change for change in changes.items() if change[1]])

    def record_changes(self, turn: int, changes: Iterable[tuple[int, int]]) -> None:
        if self._last_turn <= 0 < turn or not self._last_turn:
            self._thinning = Thinning(_TRACK_ROWS - _LEAD_IN_ROWS)
            self._first_turn = self._last_turn = turn
        for key, change in changes:
            self._change(turn, key, change)
        self._last_turn = turn
        if self._first_rows:
            offset = _LEAD_IN_ROWS + self._thinning.place(turn)
            for key, first_row in self._first_rows.items():
                self._ring.replace(first_row + offset, self.amounts[key].now, turn, key)

    def _change(self, turn: int, key: int, change: int) -> None:
        amount = self.amounts.get(key) or self.amounts.setdefault(key, Amount(self._first_turn))
        amount.lead_in += [(self._last_turn, amount.now), (turn, amount.now + change)]
        amount.now += change
        if amount.now > amount.highest:
            amount.highest = amount.now
            amount.rises += 1
        amount.falls_in_a_row = amount.falls_in_a_row + 1 if change < 0 else 0
        moves = max(amount.rises, amount.falls_in_a_row)
        if moves >= _MOVES_TO_EARN_A_TRACK and not amount.has_earned_track:
            amount.has_earned_track = True
            self._begin_track(key, amount)

    def _begin_track(self, key: int, amount: Amount) -> None:
        # Of several points at one turn, the last holds.
        points = [*dict(amount.lead_in).items(), *[(0, 0)] * _TRACK_ROWS][:_TRACK_ROWS]
        rows = [self._ring.push(level, turn, key) for turn, level in points]
        if all(rows):
            self._first_rows[key] = rows[0]
