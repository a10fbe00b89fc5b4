"""Splits each collective into waiting for the last rank to arrive, and the transfer after that."""

import numpy as np

from rankscope.core.model.collectives import POINT_TO_POINT, RENDEZVOUS, Op, State
from rankscope.core.model.columns import grouped, lengths
from rankscope.core.model.run import Rank, Run
from rankscope.core.model.tables import UNKNOWN, Rows, Table
from rankscope.core.timing.alignment import MOST_DRIFT, Clock, alignment
from rankscope.core.timing.matching import ABSENT, LinedUp, line_up

ARRIVALS = Table(
    "arrivals",
    np.dtype(
        [
            ("waiting", "<i8"),  # from the collective's start until the last rank's
            ("error", "<i8"),  # the most by which clocks can make `waiting` wrong
            ("caused", "<i8"),  # on the last rank: how long the others waited, on average
            ("last", "<i4"),  # the rank that came last, if the clocks can tell
            ("last_row", "<i4"),  # its row of COLLECTIVES
        ]
    ),
    ("waiting", "error", "last", "last_row"),
)
"""A row for each row of a rank's COLLECTIVES."""

_NO_BOUND = float(1 << 60)


def arrivals(run: Run) -> dict[int, Rows]:
    return run.once(_split_all)


def _split_all(run: Run) -> dict[int, Rows]:
    found = {rank.number: ARRIVALS.rows(len(rank.collectives)) for rank in run}
    if sum(bool(lengths(rank.collectives).any()) for rank in run) > 1:
        for lined in line_up(run).values():
            if len(lined.ranks) > 1:
                _split_group(run, lined, found)
        _split_pairs(run, found)
    return found


def _split_group(run: Run, lined: LinedUp, found: dict[int, Rows]) -> None:
    ops = lined.column("op")
    usable = (lined.rows != ABSENT) & (lined.column("start") > 0) & (ops == ops[0])
    usable &= (lined.column("end") > 0) & (lined.column("state") != State.FAILED)
    positions = np.flatnonzero(usable.all(0))
    if not len(positions):
        return
    starts, ends, errors = _aligned(run, lined, positions)
    times = np.maximum(ends - starts, 0)
    each = np.arange(len(positions))
    if (errors >= _NO_BOUND).any():
        # With no common clock, all that is known is that the ranks finish at about the same time.
        starts, ends = -times, np.zeros_like(times)
    last = starts.argmax(0)
    arrival = starts[last, each]
    is_rendezvous = np.isin(ops[0, positions], RENDEZVOUS)
    errors = np.minimum(errors + errors[last, each], _NO_BOUND)
    # A rank that is always late leaves the clocks loose by just that much. But ranks leave a
    # rendezvous within one transfer of each other, and the last to come has timed the transfer.
    by_durations = times[last, each] + abs(ends - ends[last, each])
    errors = np.where(is_rendezvous, np.minimum(errors, by_durations), errors)
    errors[_clock_ids(lined.ranks)[:, None] == _clock_ids(lined.ranks)[last]] = 0
    waiting = np.minimum(arrival - starts, times)
    # The root of a broadcast, say, can leave before the last rank has come.
    waiting[~is_rendezvous & (ends + errors < arrival)] = 0
    is_last = np.arange(len(starts))[:, None] == last
    is_sure = (is_last | (arrival - starts > errors)).all(0)
    caused = waiting.sum(0) // (len(starts) - 1)
    numbers = np.array([rank.number for rank in lined.ranks])
    rows = lined.rows[:, positions]
    for index, rank in enumerate(lined.ranks):
        own, at = found[rank.number], rows[index]
        own["waiting"][at] = waiting[index]
        own["error"][at] = np.minimum(np.ceil(errors[index]), times[index])
        own["caused"][at] = np.where(is_last[index] & is_sure, caused, 0)
        waited = waiting[index] > errors[index]
        own["last"][at] = np.where(waited, numbers[last], UNKNOWN)
        own["last_row"][at] = np.where(waited, rows[last, each], UNKNOWN)


def _aligned(run: Run, lined: LinedUp, positions: Rows) -> tuple[Rows, Rows, Rows]:
    starts, ends = lined.column("start", positions), lined.column("end", positions)
    errors = np.zeros(starts.shape)
    if _clock_ids(lined.ranks).any():
        for index, rank in enumerate(lined.ranks):
            clock = alignment(run)[rank.number]
            errors[index] = _errors(clock, starts[index])
            shift = clock.to_common(starts[index]) - starts[index]
            starts[index] += shift
            ends[index] += shift
    return starts, ends, errors


def _clock_ids(ranks: list[Rank]) -> Rows:
    ids: dict[object, int] = {}
    return np.array([ids.setdefault(rank.clock_domain, len(ids)) for rank in ranks])


def _errors(clock: Clock, times: Rows) -> Rows:
    """`Clock.error_at` for many times, from the knot before each."""
    if not len(clock.knots):
        return np.full(len(times), 0.0 if clock.aligned else _NO_BOUND)
    since = times - clock.origin
    knot = np.maximum(np.searchsorted(clock.knots, since) - 1, 0)
    moved = np.abs(np.interp(since, clock.knots, clock.offsets) - clock.offsets[knot])
    found: Rows = clock.errors[knot] + moved + MOST_DRIFT * np.abs(since - clock.knots[knot])
    return found


def _split_pairs(run: Run, found: dict[int, Rows]) -> None:
    """A send and its receive wait for each other. Pipelines do so by design: no blame."""
    for rank in run:
        rows = rank.collectives
        paired = np.flatnonzero(np.isin(rows["op"], POINT_TO_POINT) & (lengths(rows) > 0))
        for own in grouped(*(rows[column][paired] for column in ("op", "group", "peer", "tag"))):
            first = rows[paired[own[0]]]
            peer = run.ranks.get(int(first["peer"]))
            if peer and run.groups[first["group"]].comparable_from is not None:
                _pair(run, rank, paired[own], peer, found[rank.number])


def _pair(run: Run, rank: Rank, own: Rows, peer: Rank, found: Rows) -> None:
    rows, theirs = rank.collectives, peer.collectives
    first = rows[own[0]]
    matches = theirs["op"] == (Op.SEND if first["op"] == Op.RECV else Op.RECV)
    matches &= (theirs["peer"] == rank.number) & (theirs["start"] > 0)
    matches &= (theirs["group"] == first["group"]) & (theirs["tag"] == first["tag"])
    other = np.flatnonzero(matches)
    _, mine, its = np.intersect1d(rows["seq"][own], theirs["seq"][other], return_indices=True)
    own, other = own[mine], other[its]
    posted, answered = rows["start"][own], theirs["start"][other]
    errors = np.zeros(len(own))
    if _clock_ids([rank, peer]).any():
        clock, peers_clock = alignment(run)[rank.number], alignment(run)[peer.number]
        errors = _errors(clock, posted) + _errors(peers_clock, answered)
        posted, answered = clock.to_common(posted), peers_clock.to_common(answered)
    times = lengths(rows)[own]
    fits = (errors < _NO_BOUND) & (answered - posted <= times + errors)
    waiting = np.clip(answered - posted, 0, times)
    found["waiting"][own[fits]] = waiting[fits]
    found["error"][own[fits]] = np.minimum(np.ceil(errors), times)[fits]
    waited = fits & (waiting > errors)
    found["last"][own[waited]] = peer.number
    found["last_row"][own[waited]] = other[waited]
