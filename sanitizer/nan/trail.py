"""Follows a non-finite value that did harm back through collectives to the rank that made it."""

import collections
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from rankscope.core.frames import Stack
from rankscope.core.run import Run
from rankscope.sanitizer.nan.records import (
    COLUMNS,
    HARMS,
    ON_PURPOSE_IF_INFINITE,
    TABLE,
    Cause,
    Event,
    Value,
)
from rankscope.sanitizer.tap.reading import Line, line_of, table_of

EVENTS = table_of(TABLE, COLUMNS)
_MOST_HOPS = 64


@dataclass(frozen=True, eq=False)
class Record:
    rank: int
    row: Any

    def __getitem__(self, column: str) -> int:
        return int(self.row[column])

    @property
    def is_mask(self) -> bool:
        return self["cause"] in ON_PURPOSE_IF_INFINITE and self["value"] == Value.INFINITE

    def stack(self, run: Run) -> Stack:
        """Of the line to look at, which for a backward operator is its forward line."""
        if self["cause"] == Cause.COMPILED:
            return run.stacks[self["before"]]
        return run.stacks[self["forward"] or self["stack"]]

    def line(self, run: Run) -> Line:
        return line_of(self.stack(run))


class Trail(NamedTuple):
    origin: Record
    """Still a received value if no rank is known to have sent it."""
    harm: Record
    first_send: Record | None = None


def records(run: Run, *events: Event) -> list[Record]:
    return [
        Record(rank.number, row)
        for rank in run
        if rank.has(EVENTS)
        for row in rank.table(EVENTS)
        if row["event"] in events
    ]


def trails(run: Run) -> list[Trail]:
    """The earliest first."""
    harms = records(run, *HARMS)
    if not harms:
        return []
    senders = _Senders(run)
    found = [trail for harm in harms for trail in senders.trace(harm)]
    return sorted(found, key=lambda one: (one.origin["step"], one.origin["time"], one.origin.rank))


class _Senders:
    def __init__(self, run: Run) -> None:
        self._sends: dict[tuple[int, int], list[Record]] = collections.defaultdict(list)
        for send in records(run, Event.SENT):
            self._sends[send["event_lane"], send["event_ordinal"]].append(send)
        self._makers: dict[tuple[int, int], list[Record]] = {}

    def trace(self, harm: Record) -> Iterator[Trail]:
        if harm["cause"] != Cause.RECEIVED:
            yield Trail(harm, harm)
            return
        makers = self._makers_behind((harm["lane"], harm["ordinal"]), _MOST_HOPS)
        faults = [maker for maker in makers if not maker.is_mask]
        yield from (Trail(maker, harm, maker) for maker in faults)
        # A mask that another rank sent is harmless until this one computes a NaN from it.
        is_harmless = harm["event"] == Event.WEIGHTS and harm["event_value"] == Value.INFINITE
        if not faults and not (makers and is_harmless) and harm["event"] != Event.READ:
            yield Trail(harm, harm)

    def _makers_behind(self, exchange: tuple[int, int], hops: int) -> list[Record]:
        if exchange not in self._makers:
            found = self._makers[exchange] = []
            for send in self._sends.get(exchange, ()):
                if send["cause"] != Cause.RECEIVED:
                    found.append(send)
                elif hops:
                    found += self._makers_behind((send["lane"], send["ordinal"]), hops - 1)
            found[:] = dict.fromkeys(found)
        return self._makers[exchange]
