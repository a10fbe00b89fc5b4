"""Decides when a costly reading is taken."""

import math
import time

from rankscope.core.capture.step_signal import Pause

_TURNS_PER_E_FOLD = 24
_LONGEST_WAIT_S = 30.0


class Pace:
    """Readings take a fixed share of the time, and so that short runs have enough, a few more.

    Those extra ones thin out geometrically: there are under 300 in a million steps.
    """

    def __init__(self, share: float) -> None:
        self._share = share
        self._next_turn = 0
        self._next_time = self._began = 0.0
        self._cost = math.inf

    def is_due(self, turn: int) -> bool:
        self._began = time.perf_counter()
        return turn >= self._next_turn or self._began >= self._next_time

    def pause(self, turn: int) -> Pause:
        return Pause(self._next_turn - turn, self._next_time - time.perf_counter())

    def taken(self, turn: int) -> None:
        now = time.perf_counter()
        # The lesser of two, because one reading may have been descheduled.
        cost, self._cost = min(self._cost, now - self._began), now - self._began
        self._next_time = now + min(cost / self._share, _LONGEST_WAIT_S)
        self._next_turn = turn + 1 + turn // _TURNS_PER_E_FOLD
