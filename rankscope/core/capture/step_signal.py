"""Tells sources of the end of a step, and spares those that have nothing to do for a while.

A step has pushed our code out of the caches, so even a listener that returns at once costs 10 us.
"""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

from rankscope.core.capture.events import Signal

_NOW = (0.0, 0.0)


class Pause(NamedTuple):
    """A listener returns it to be left out until either has passed. It may be called earlier."""

    steps: float = math.inf
    seconds: float = math.inf


class StepSignal(Signal[int]):
    def __init__(self) -> None:
        super().__init__()
        self.turn = 0
        """The steps that were seen, whatever their numbers."""
        self._last_step = -1
        self._due: dict[Callable[[int], object], tuple[float, float]] = {}
        self._first_turn, self._first_time = _NOW
        self.on_change = self.wake

    def wake(self) -> None:
        """Ends all pauses, also for the listeners that are yet to hear of this step."""
        self._due = {}
        self._first_turn, self._first_time = _NOW

    def emit(self, value: int) -> None:
        if value != self._last_step:  # otherwise the job confirms a step of its optimizer's
            self._last_step = value
            self.turn += 1
        if self.turn >= self._first_turn or time.monotonic() >= self._first_time:
            self._call_those_due(value)

    def _call_those_due(self, step: int) -> None:
        now, pauses_at_start = time.monotonic(), self._due
        first_turn = first_time = math.inf
        for listener in self.listeners:
            due_turn, due_time = self._due.get(listener, _NOW)
            if self.turn >= due_turn or now >= due_time:
                pause = listener(step)
                due_turn, due_time = _NOW
                if type(pause) is Pause:
                    due_turn, due_time = self.turn + pause.steps, now + pause.seconds
                self._due[listener] = due_turn, due_time
            if due_turn < first_turn:
                first_turn = due_turn
            if due_time < first_time:
                first_time = due_time
        if self._due is pauses_at_start:  # no listener has woken the others
            self._first_turn, self._first_time = first_turn, first_time
