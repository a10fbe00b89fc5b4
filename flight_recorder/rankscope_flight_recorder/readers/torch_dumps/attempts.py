"""Tells apart the dumps of several runs.

A restarted job overwrites the dumps of the ranks that dump again, and leaves the others' behind.
Comparing such a stale dump with the new ones would blame its rank.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator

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
        return not shares_a_rank and not _ended_before(older.newest, self.newest)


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
        newest = max(left, key=lambda dump: dump.last_time)
        part = Attempt([dump for dump in left if not _ended_before(dump, newest)])
        left = [dump for dump in left if part.dumps.get(dump.rank) is not dump]
        yield part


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
