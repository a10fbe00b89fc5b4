"""Tells apart the dumps of several runs.

A restarted job overwrites the dumps of the ranks that dump again, and leaves the others' behind.
Comparing such a stale dump with the new ones would blame its rank.
"""

import functools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from rankscope.core.model.tables import UNKNOWN
from rankscope_flight_recorder.readers.torch_dumps.dump import Dump

_CLOCK_ERROR_NS = 60 * 10**9
_DEFAULT_TIMEOUT_NS = 30 * 60 * 10**9
_FIRST_COLLECTIVES = 3


class Attempt:
    def __init__(self, dumps: list[Dump]) -> None:
        self.newest = max(dumps, key=lambda dump: dump.last_time)
        self.dumps = {dump.rank: dump for dump in dumps}

    def can_join(self, older: "Attempt") -> bool:
        shares_a_rank = any(rank in self.dumps for rank in older.dumps)
        return not shares_a_rank and not _Present(self.dumps.values()).excludes(older.newest)


def split_attempts(dumps: Iterable[Dump]) -> list[Attempt]:
    """The oldest first."""
    in_series: dict[str, list[Dump]] = defaultdict(list)
    for dump in dumps:
        in_series[dump.series].append(dump)
    parts = [part for series in in_series.values() for part in _split_by_time(series)]
    attempts: list[Attempt] = []
    for part in sorted(parts, key=_preference, reverse=True):
        if joined := next((attempt for attempt in attempts if attempt.can_join(part)), None):
            joined.dumps.update(part.dumps)
        else:
            attempts.append(part)
    return attempts[::-1]


def _preference(attempt: Attempt) -> tuple[int, bool, str]:
    """Of the same dumps in two forms, the one with stacks."""
    return attempt.newest.last_time, any(attempt.newest.stacks), attempt.newest.name


def _split_by_time(series: list[Dump]) -> Iterator[Attempt]:
    left = series
    while left:
        present = _Present(left)
        part = Attempt([dump for dump in left if not present.excludes(dump)])
        left = [dump for dump in left if part.dumps.get(dump.rank) is not dump]
        yield part


class _Position(NamedTuple):
    """In one group's sequence of collectives."""

    first: int
    done: int
    issued: int


class _Present:
    """The newest of some dumps, and those that overlap it in time."""

    def __init__(self, dumps: Collection[Dump]) -> None:
        self._dumps = dumps
        self._newest = max(dumps, key=lambda dump: dump.last_time)
        entries = self._newest.entries
        # A dump of only the unfinished entries does not tell what the rank did before them.
        has_history = (
            self._newest.is_contiguous
            and len(entries) > _FIRST_COLLECTIVES
            and entries["retired"][0]
        )
        self._since = min(int(entries["created"][0]), self._newest.last_time) if has_history else 0

    def excludes(self, dump: Dump) -> bool:
        if _ended_before(dump, self._newest):
            return True
        if not UNKNOWN < dump.last_time < self._since:
            return False
        # The rings have wrapped since its last entry. So they may, while a rank waits for others
        # that work in groups of their own. But then its place in the shared groups fits theirs.
        is_clearly_older = dump.last_time + _CLOCK_ERROR_NS < self._since
        for name, old in _positions(dump).items():
            if new := self._positions.get(name):
                in_both = min(old.issued, new.issued) - max(old.first, new.first) + 1
                if old.done > new.issued or new.done > old.issued + _FIRST_COLLECTIVES:
                    return True
                if is_clearly_older and in_both >= _FIRST_COLLECTIVES:
                    return True
        return False

    @functools.cached_property
    def _positions(self) -> dict[str, _Position]:
        furthest: dict[str, _Position] = {}
        for dump in self._dumps:
            if dump.last_time >= self._since:
                for name, position in _positions(dump).items():
                    furthest[name] = _Position(*map(max, position, furthest.get(name, position)))
        return furthest


def _positions(dump: Dump) -> dict[str, _Position]:
    """By the group's name. Sends may use up a group's numbers, so a group with any has none."""
    positions = {}
    for index, group in enumerate(dump.groups):
        entries = dump.entries[dump.entries["group"] == index]
        if len(entries) and not entries["is_p2p"].any() and (group.name or group.is_default):
            numbers = entries["collective_seq"]
            # gloo also retires a collective that timed out, which is the last.
            done = numbers[:-1][entries["retired"][:-1]].max(initial=0)
            positions[group.name] = _Position(int(numbers[0]), int(done), int(numbers[-1]))
    return positions


def _ended_before(dump: Dump, newest: Dump) -> bool:
    if dump.last_time <= UNKNOWN:
        return False
    # A rank that only waited for a latecomer's first collectives is of the same run.
    if newest.is_complete and dump.entries["record_id"][-1] >= _FIRST_COLLECTIVES:
        started = min(int(newest.entries["created"][0]), newest.last_time)
        if dump.last_time + _CLOCK_ERROR_NS < started:
            return True
    # No rank of a live job can be silent for much longer than its peers wait for it.
    patience = 2 * max(newest.timeout_ns, _DEFAULT_TIMEOUT_NS)
    return dump.last_time + patience < newest.last_time
