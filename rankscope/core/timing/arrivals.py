"""Who reached each collective or message last, and how long the others waited for that rank.

A collective on a device is reached when the device gets to it. When its host issued it says
nothing, since a host that reads a result is late without delaying anybody.
"""

import functools
import threading
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rankscope.core.model.collectives import RENDEZVOUS, CollectiveFlag, Op, State
from rankscope.core.model.columns import grouped, is_message
from rankscope.core.model.device_marks import DEVICE_TIME_ERROR_NS
from rankscope.core.model.run import Rank, Run
from rankscope.core.model.tables import Rows, Table
from rankscope.core.timing.alignment import MOST_DRIFT, Clock, alignment
from rankscope.core.timing.matching import ABSENT, LinedUp, line_up

ARRIVALS = Table(
    "arrivals",
    np.dtype(
        [
            ("waiting", "<i8"),  # from the collective's start until the last rank's
            ("error", "<i8"),  # the most by which clocks can make `waiting` wrong
            ("lead", "<i8"),  # from `reached_times` until the last rank's, waited for or not
            ("meeting", "<i8"),  # equal on all ranks that take part
            ("last", "<i4"),  # the rank that came last, if the clocks can tell
            ("last_row", "<i4"),  # its row of COLLECTIVES
        ]
    ),
    ("waiting", "error", "lead", "meeting", "last", "last_row"),
)
"""A row for each row of a rank's COLLECTIVES."""

_NO_BOUND = float(1 << 60)
_RANKS_KEPT = 16  # the tables of a thousand ranks would fill the memory
_OF_A_GROUP = 1 << 62


def arrivals(run: Run) -> "Arrivals":
    return run.once(Arrivals)


def reached_times(rows: Rows) -> Rows:
    """When the rank got to each of its COLLECTIVES, or UNKNOWN."""
    on_host = (rows["flags"] & CollectiveFlag.ON_DEVICE.value == 0) & (rows["issued"] > 0)
    return np.where(on_host, rows["issued"], rows["start"])


def reading_errors(rows: Rows) -> Rows:
    """The most by which the times of each of these COLLECTIVES are off on the rank's own clock."""
    return np.where(rows["flags"] & CollectiveFlag.MARKED.value, DEVICE_TIME_ERROR_NS, 0)


class _Times(NamedTuple):
    """Of some collectives, on the common clock. Without an end, one lasts no time."""

    reached: Rows
    start: Rows
    end: Rows
    error: Rows

    @staticmethod
    def of(rows: Rows, clock: Clock | None) -> "_Times":
        """No clock is needed among ranks that read the same one."""
        reached = reached_times(rows)
        start = np.where(rows["start"] > 0, rows["start"], reached)
        end = np.maximum(rows["end"], start)
        if clock is None:
            return _Times(reached, start, end, reading_errors(rows).astype(float))
        shift = clock.to_common(start) - start
        errors = _errors(clock, start) + reading_errors(rows)
        return _Times(reached + shift, start + shift, end + shift, errors)

    def from_ends(self) -> "_Times":
        """With no common clock, all that is known is that ranks finish at about the same time."""
        unknown = np.full(len(self.end), _NO_BOUND)
        return _Times(self.reached - self.end, self.start - self.end, self.end * 0, unknown)


class Arrivals:
    """ARRIVALS by the number of a rank, made on demand."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._memberships: dict[int, list[tuple[_Group, int]]] = {}
        for lined in line_up(run).values():
            if len(lined.ranks) > 1 and len(positions := _usable_positions(lined)):
                group = _Group(run, lined, positions)
                for member, rank in enumerate(lined.ranks):
                    self._memberships.setdefault(rank.number, []).append((group, member))
        self._for_each_member(_Group.note_arrival)
        self._table_of = functools.lru_cache(_RANKS_KEPT)(self._make_table)
        self._has_added_up = False
        self._lock = threading.Lock()

    def __getitem__(self, number: int) -> Rows:
        return self._table_of(number)

    def caused(self, number: int) -> Rows:
        """For each collective that the rank reached last, how long the others waited on average."""
        with self._lock:
            if not self._has_added_up:
                self._for_each_member(_Group.add_waiting)
                self._has_added_up = True
        caused = np.zeros(len(self._run.ranks[number].outline), np.int64)
        for group, member in self._memberships.get(number, ()):
            group.fill_caused(caused, member)
        return caused

    def _for_each_member(self, visit: Callable[["_Group", int], None]) -> None:
        """Rank by rank, so that each table is decoded once."""
        for number in sorted(self._memberships):
            for group, member in self._memberships[number]:
                visit(group, member)

    def _make_table(self, number: int) -> Rows:
        rank = self._run.ranks[number]
        table = ARRIVALS.rows(len(rank.outline))
        for group, member in self._memberships.get(number, ()):
            group.fill(table, member)
        rows, kinds = rank.collectives, rank.outline.kinds
        messages = rank.outline.where(is_message(kinds) & (reached_times(kinds) > 0))
        for channel in grouped(*(rows[name][messages] for name in ("op", "group", "peer", "tag"))):
            _fill_messages(self._run, rank, messages[channel], table)
        return table


def _usable_positions(lined: LinedUp) -> Rows:
    """Where all ranks made the same call, and it has an end or is a rendezvous."""
    has_all = (lined.rows != ABSENT).all(0)
    is_timed, is_issued = has_all.copy(), has_all.copy()
    ops = lined.ranks[0].outline.column("op", lined.rows[0])
    for rank, indexes in zip(lined.ranks, lined.rows, strict=True):
        kinds, kind_of = rank.outline.kinds, rank.outline.kind_of.take(indexes)
        is_reached = (kinds["state"] != State.FAILED) & (reached_times(kinds) > 0)
        agrees = (kinds["op"].take(kind_of) == ops) & is_reached.take(kind_of)
        has_end = (kinds["end"] > 0).take(kind_of)
        is_timed &= agrees & has_end
        is_issued &= agrees & ~has_end
    return np.flatnonzero(is_timed | (is_issued & np.isin(ops, RENDEZVOUS)))


class _Group:
    """The last arrival at each collective of one group."""

    def __init__(self, run: Run, lined: LinedUp, positions: Rows) -> None:
        self._lined, self._positions = lined, positions
        domains: dict[object, int] = {}
        self._domains = np.array(
            [domains.setdefault(rank.clock_domain, len(domains)) for rank in lined.ranks]
        )
        self._clocks = [
            alignment(run)[rank.number] if len(domains) > 1 else None for rank in lined.ranks
        ]
        self._is_aligned = all(clock is None or clock.aligned for clock in self._clocks)
        outline = lined.ranks[0].outline
        first = outline.kinds.take(outline.kind_of.take(self._rows(0)))
        self._is_rendezvous, self._is_timed = np.isin(first["op"], RENDEZVOUS), first["end"] > 0
        self._error_on_one_clock = 2 * reading_errors(first)
        self._can_split = self._is_timed & (first["start"] > 0)
        self._numbers = np.array([rank.number for rank in lined.ranks])
        self._last = np.zeros(len(positions), np.int32)

    def note_arrival(self, member: int) -> None:
        """For each member in turn, before anything else."""
        times = self._times(member)
        if member == 0:
            self._latest, self._all_reached = _Times(*map(np.copy, times)), times.reached
            return
        later = np.flatnonzero(times.start > self._latest.start)
        self._last[later] = member
        for latest, part in zip(self._latest, times, strict=True):
            latest[later] = part[later]
        self._all_reached = np.maximum(self._all_reached, times.reached)

    def add_waiting(self, member: int) -> None:
        """For each member in turn, before `fill_caused`."""
        if member == 0:
            self._waited = np.zeros(len(self._positions), np.int64)
            self._is_sure = self._can_split.copy()
        times = self._times(member)
        waiting, errors = self._split(member, times)
        self._waited += waiting
        self._is_sure &= (self._last == member) | (self._latest.start - times.start > errors)

    def fill_caused(self, caused: Rows, member: int) -> None:
        was_last = self._is_sure & (self._last == member)
        caused[self._rows(member)[was_last]] = self._waited[was_last] // (len(self._numbers) - 1)

    def fill(self, table: Rows, member: int) -> None:
        times, rows, can_split = self._times(member), self._rows(member), self._can_split
        waiting, errors = self._split(member, times)
        lead = self._all_reached - times.reached
        lead = np.where(self._is_rendezvous, np.minimum(lead, times.end - times.reached), lead)
        proven_lead = np.maximum(self._all_reached - times.reached - errors, 0)
        table["lead"][rows] = np.where(self._is_timed, lead, proven_lead)
        table["meeting"][rows] = _OF_A_GROUP | self._lined.group << 32 | self._positions
        table["waiting"][rows[can_split]] = waiting[can_split]
        table["error"][rows[can_split]] = np.minimum(errors, times.end - times.start)[can_split]
        has_waited = can_split & (waiting > errors)
        last = self._last[has_waited]
        table["last"][rows[has_waited]] = self._numbers[last]
        table["last_row"][rows[has_waited]] = self._lined.rows[last, self._positions[has_waited]]

    def _rows(self, member: int) -> Rows:
        rows: Rows = self._lined.rows[member].take(self._positions).astype(np.intp)
        return rows

    def _times(self, member: int) -> _Times:
        rows = self._lined.ranks[member].collectives.take(self._rows(member))
        times = _Times.of(rows, self._clocks[member])
        return times if self._is_aligned else times.from_ends()

    def _split(self, member: int, times: _Times) -> tuple[Rows, Rows]:
        """How long the member waited, and the error of that."""
        latest = self._latest
        errors = np.minimum(times.error + latest.error, _NO_BOUND)
        if self._is_aligned:
            shares_clock = self._domains[self._last] == self._domains[member]
            errors = np.where(shares_clock, self._error_on_one_clock, errors)
        # A rank that is always late leaves the clocks loose by just that much. But ranks leave a
        # rendezvous within one transfer of each other, and the last to come has timed the transfer.
        by_durations = latest.end - latest.start + abs(times.end - latest.end)
        is_bounded = self._is_rendezvous & self._is_timed
        errors = np.ceil(np.where(is_bounded, np.minimum(errors, by_durations), errors))
        waiting = np.minimum(latest.start, times.end) - times.start
        # The root of a broadcast, say, can leave before the last rank has come.
        waiting[~self._is_rendezvous & (latest.start - times.end > errors)] = 0
        return waiting, errors.astype(np.int64)


def _fill_messages(run: Run, rank: Rank, indexes: Rows, table: Rows) -> None:
    """A send and its receive wait for each other. Pipelines do so by design: no `caused`."""
    first = rank.collectives[indexes[0]]
    peer = run.ranks.get(int(first["peer"]))
    if peer is None or run.groups[first["group"]].comparable_from is None:
        return
    indexes, answers = _answers(rank, indexes, peer)
    sender, sends = (rank, indexes) if first["op"] == Op.SEND else (peer, answers)
    table["meeting"][indexes] = sender.number << 32 | sends

    rows = rank.collectives.take(indexes)
    shares_clock = rank.clock_domain == peer.clock_domain
    clocks = [None if shares_clock else alignment(run)[end.number] for end in (rank, peer)]
    mine, theirs = _Times.of(rows, clocks[0]), _Times.of(peer.collectives.take(answers), clocks[1])
    errors, times = mine.error + theirs.error, mine.end - mine.start
    if (errors >= _NO_BOUND).any():
        mine, theirs = mine.from_ends(), theirs.from_ends()
        errors = np.where(theirs.start < 0, -theirs.start, _NO_BOUND)
    table["lead"][indexes] = np.maximum(theirs.reached - mine.reached, 0)
    fits = (times > 0) & (errors < _NO_BOUND) & (theirs.start - mine.start <= times + errors)
    waiting = np.clip(theirs.start - mine.start, 0, times)
    table["waiting"][indexes[fits]] = waiting[fits]
    table["error"][indexes[fits]] = np.minimum(np.ceil(errors), times)[fits]
    has_waited = fits & (waiting > errors)
    table["last"][indexes[has_waited]] = peer.number
    table["last_row"][indexes[has_waited]] = answers[has_waited]


def _answers(rank: Rank, indexes: Rows, peer: Rank) -> tuple[Rows, Rows]:
    """The messages of one channel that the peer has reached too, and its rows for them."""
    first, rows = rank.collectives[indexes[0]], peer.collectives
    matches = rows["op"] == (Op.SEND if first["op"] == Op.RECV else Op.RECV)
    matches &= (rows["peer"] == rank.number) & (reached_times(rows) > 0)
    matches &= (rows["group"] == first["group"]) & (rows["tag"] == first["tag"])
    answers = np.flatnonzero(matches)
    seqs = rank.collectives["seq"][indexes]
    _, mine, theirs = np.intersect1d(seqs, rows["seq"][answers], return_indices=True)
    return indexes[mine], answers[theirs]


def _errors(clock: Clock, times: Rows) -> Rows:
    """`Clock.error_at` for many times, from the knot before each."""
    if not len(clock.knots):
        return np.full(len(times), 0.0 if clock.aligned else _NO_BOUND)
    since = times - clock.origin
    knot = np.maximum(np.searchsorted(clock.knots, since) - 1, 0)
    moved = np.abs(np.interp(since, clock.knots, clock.offsets) - clock.offsets[knot])
    errors: Rows = clock.errors[knot] + moved + MOST_DRIFT * np.abs(since - clock.knots[knot])
    return errors
