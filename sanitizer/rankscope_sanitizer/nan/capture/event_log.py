"""Writes the events of the `nan` check, each distinct one once."""

import collections
import weakref
from typing import TYPE_CHECKING

from rankscope.core.capture.rings import RecordRing
from rankscope_sanitizer.nan.capture.tracker import Origin, Place
from rankscope_sanitizer.nan.records import COLUMNS, TABLE, Event

if TYPE_CHECKING:
    from rankscope.core.capture.session import Session

# Together they fit the kept ring, so that lesser events never take the room of greater ones.
_MOST = {Event.WEIGHTS: 32, Event.LOSS: 32, Event.READ: 32, Event.AROSE: 32}
_MOST_SENDS_OF_AN_ORIGIN = 64


class EventLog:
    def __init__(self, session: "Session") -> None:
        self._kept = RecordRing(session.recorder, TABLE, COLUMNS, sum(_MOST.values()), kept=True)
        self._sent = RecordRing(session.recorder, f"{TABLE}/sent", COLUMNS, 2048)
        self._written: dict[Event, set[object]] = collections.defaultdict(set)
        self._sends: weakref.WeakKeyDictionary[Origin, int] = weakref.WeakKeyDictionary()

    def reached(self, origin: Origin, event: Event, value: int, at: Place) -> None:
        line = origin.cause, origin.place.stack, origin.place.forward
        written = self._written[event]
        if line not in written and len(written) < _MOST[event]:
            written.add(line)
            self._kept.push(*_fields(origin, event, value, at), 0, 0)

    def sent(self, origin: Origin, value: int, at: Place, exchange: tuple[int, int]) -> None:
        self._sends[origin] = self._sends.get(origin, 0) + 1
        if self._sends[origin] <= _MOST_SENDS_OF_AN_ORIGIN:
            self._sent.push(*_fields(origin, Event.SENT, value, at), *exchange)


def _fields(origin: Origin, event: Event, value: int, at: Place) -> tuple[int, ...]:
    turned = origin.turned
    turning = (turned.forward or turned.stack, turned.operator) if turned else (0, 0)
    return (
        *origin.place, origin.cause, origin.value, origin.before, *turning, *origin.exchange,
        event, value, at.step, at.stack, at.operator,
    )  # fmt: skip
