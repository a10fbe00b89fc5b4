"""Follows a non-finite value that did harm back through collectives to the rank that made it."""

import collections
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from rankscope.core.model.frames import Stack
from rankscope.core.model.run import Run
from rankscope.core.timing.alignment import alignment
from rankscope_sanitizer.nan.records import (
    COLUMNS,
    HARMS,
    ON_PURPOSE_IF_INFINITE,
    TABLE,
    Cause,
    Event,
    Value,
)
from rankscope_sanitizer.tap.reading import Line, line_of, table_of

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
    doubted: int | None = None
    """The origin's rank, if the value may be another's that came as a number or in a pickle."""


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
    traced = [trail for harm in harms for trail in senders.trace(harm)]
    clocks = alignment(run)

    def precedence(trail: Trail) -> tuple[int, bool, int]:
        origin = trail.origin
        time = int(clocks[origin.rank].to_common(origin["time"]))
        return origin["step"], origin["cause"] != Cause.MADE, time

    traced.sort(key=precedence)
    first = traced[0] if traced else None
    if (
        first
        and first.origin["cause"] in (Cause.FOUND, Cause.CONSTANT)
        and first.origin["step"] > 0
    ):
        # It came from outside torch, but a line made its first NaN earlier in that very step.
        made = [Trail(record, first.harm) for record in records(run, Event.AROSE)]
        step, _, time = precedence(first)
        traced[:0] = [
            trail for trail in made if (step, False, 0) <= precedence(trail) < (step, False, time)
        ]
    return _mark_echoes(traced, senders)


def _mark_echoes(traced: list[Trail], senders: "_Senders") -> list[Trail]:
    """Two ranks whose values first left them in the same collective each had their own."""
    local = [trail.origin for trail in traced if trail.origin["cause"] != Cause.RECEIVED]
    if not local:
        return traced
    exchange = senders.first_exchange(local[0])
    convicted = {local[0].rank} | {
        origin.rank
        for origin in local
        if origin["cause"] == Cause.MADE
        or (exchange and senders.first_exchange(origin) == exchange)
    }
    unclear = {origin.rank for origin in local} - convicted
    return [
        trail._replace(doubted=trail.origin.rank)
        if trail.origin.rank in unclear and trail.origin["cause"] != Cause.RECEIVED
        else trail
        for trail in traced
    ]


class _Senders:
    def __init__(self, run: Run) -> None:
        self._sends: dict[tuple[int, int], list[Record]] = collections.defaultdict(list)
        self._first_exchanges: dict[tuple[int, int], tuple[int, int]] = {}
        for send in records(run, Event.SENT):
            exchange = send["event_lane"], send["event_ordinal"]
            self._sends[exchange].append(send)
            self._first_exchanges.setdefault((send.rank, send["time"]), exchange)
        self._makers: dict[tuple[int, int], list[Record]] = {}

    def first_exchange(self, origin: Record) -> tuple[int, int] | None:
        return self._first_exchanges.get((origin.rank, origin["time"]))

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
            makers = self._makers[exchange] = []
            for send in self._sends.get(exchange, ()):
                if send["cause"] != Cause.RECEIVED:
                    makers.append(send)
                elif hops:
                    makers += self._makers_behind((send["lane"], send["ordinal"]), hops - 1)
            makers[:] = dict.fromkeys(makers)
        return self._makers[exchange]
