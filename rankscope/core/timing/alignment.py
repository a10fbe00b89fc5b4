"""Puts the ranks of different hosts on one clock, using only their collectives.

Nobody finishes an all-reduce before everybody has started it. So each one bounds how far apart
two clocks can be, and a limit on drift carries that bound to the moments before and after it.
"""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rankscope.core.model.collectives import RENDEZVOUS, CollectiveFlag, State
from rankscope.core.model.columns import among
from rankscope.core.model.device_marks import DEVICE_TIME_ERROR_NS
from rankscope.core.model.run import Run
from rankscope.core.model.tables import UNKNOWN, Rows
from rankscope.core.timing.matching import LinedUp, line_up

MOST_DRIFT = 200e-6
"""Two quartz clocks stay well within this of each other."""

_SHORTEST_WINDOW_NS = 10**9
_MOST_WINDOWS = 256
_MOST_COLLECTIVES = 4096

Times = NDArray[np.int64]
Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Clock:
    """How one rank's clock relates to the common one, which is the lowest rank's."""

    aligned: bool = True
    """If not, no collective links it to the common clock, and its times are taken as they are."""
    origin: int = 0
    knots: Floats = field(default_factory=lambda: np.zeros(0))
    """Times on the rank's clock, counted from `origin`."""
    offsets: Floats = field(default_factory=lambda: np.zeros(0))
    errors: Floats = field(default_factory=lambda: np.zeros(0))

    def to_common(self, times: ArrayLike) -> Times:
        """UNKNOWN stays UNKNOWN."""
        local = np.asarray(times, np.int64)
        if not len(self.knots):
            return local
        offsets = np.interp(local - self.origin, self.knots, self.offsets).round().astype(np.int64)
        return np.where(local == UNKNOWN, UNKNOWN, local - offsets)

    def error_at(self, time: int) -> float:
        """The most, in nanoseconds, by which `to_common(time)` can be wrong."""
        if not len(self.knots):
            return 0.0 if self.aligned else float("inf")
        since = time - self.origin
        from_knots = self.errors + np.abs(np.interp(since, self.knots, self.offsets) - self.offsets)
        return float(np.min(from_knots + MOST_DRIFT * np.abs(since - self.knots)))

    @property
    def typical_error(self) -> float:
        return float(np.median(self.errors)) if len(self.knots) else self.error_at(0)


def alignment(run: Run) -> dict[int, Clock]:
    """The clock of each rank."""
    return run.once(_align)


def final_alignment(run: Run) -> dict[int, Clock]:
    """For times around the end of the record. A large run's is made from the ranks' tails."""
    return run.once(_align_tails) if run.is_large else alignment(run)


def error_at_end(run: Run, first: int, other: int, time: int) -> float:
    """How far wrong the `final_alignment` can make a difference between two ranks' times."""
    if run.ranks[first].clock_domain == run.ranks[other].clock_domain:
        return 0.0
    clocks = final_alignment(run)
    return clocks[first].error_at(time) + clocks[other].error_at(time)


def _align_tails(run: Run) -> dict[int, Clock]:
    clocks = _align(run, from_tails=True)
    return clocks if all(clock.aligned for clock in clocks.values()) else alignment(run)


def _align(run: Run, *, from_tails: bool = False) -> dict[int, Clock]:
    domains = list(dict.fromkeys(rank.clock_domain for rank in run))
    clocks = {domain: Clock() for domain in domains[:1]}
    # Busy groups first: they give the tightest bounds.
    waiting = (
        sorted(line_up(run).values(), key=lambda group: -len(group.seqs)) if domains[1:] else []
    )
    while len(clocks) < len(domains):
        linking = (
            group
            for group in waiting
            if len({rank.clock_domain in clocks for rank in group.ranks}) == 2
        )
        if (lined := next(linking, None)) is None:
            break
        waiting = [group for group in waiting if group is not lined]
        _align_group(run, lined, clocks, from_tails)
    return {rank.number: clocks.get(rank.clock_domain, Clock(aligned=False)) for rank in run}


def _align_group(run: Run, lined: LinedUp, clocks: dict[object, Clock], from_tails: bool) -> None:
    positions = _usable_positions(run, lined, _in_tails(lined) if from_tails else _spread(lined))
    if not len(positions):
        return
    members: dict[object, list[int]] = {}
    for index, rank in enumerate(lined.ranks):
        members.setdefault(rank.clock_domain, []).append(index)

    def last_start_and_first_end(domain: object) -> tuple[Times, Times]:
        starts, ends = [], []
        for member in members[domain]:
            rank, indexes = lined.ranks[member], lined.rows[member, positions]
            rows = rank.outline.kept_rows(indexes) if from_tails else rank.collectives.take(indexes)
            starts += [rows["start"], rows["issued"]]
            ends.append(rows["end"])
        return np.max(starts, axis=0), np.min(ends, axis=0)

    known = min(
        members.keys() & clocks.keys(),
        key=lambda domain: (clocks[domain].typical_error, str(domain)),
    )
    last_start, first_end = map(clocks[known].to_common, last_start_and_first_end(known))
    inherited = float(clocks[known].errors.max(initial=0))
    if (lined.column("flags", positions[:1]) & CollectiveFlag.MARKED).any():
        inherited += 2 * DEVICE_TIME_ERROR_NS
    for domain in [domain for domain in members if domain not in clocks]:
        own_start, own_end = last_start_and_first_end(domain)
        clocks[domain] = _fit(
            own_end, own_start - first_end, own_end - first_end, own_end - last_start, inherited
        )


def _spread(lined: LinedUp) -> Rows:
    every = max(1, len(lined.seqs) // _MOST_COLLECTIVES) | 1
    return np.arange(0, len(lined.seqs), every)


def _in_tails(lined: LinedUp) -> Rows:
    positions = np.arange(len(lined.seqs))
    for rank, rows in zip(lined.ranks, lined.rows, strict=True):
        positions = positions[rank.outline.keeps(rows[positions])]
    return positions


def _usable_positions(run: Run, lined: LinedUp, positions: Rows) -> Rows:
    def is_usable(kinds: Rows) -> Rows:
        has_times = (kinds["end"] > 0) & (np.maximum(kinds["start"], kinds["issued"]) > 0)
        usable: Rows = has_times & among(kinds["op"], RENDEZVOUS) & (kinds["state"] == State.DONE)
        return usable

    positions = lined.on_all(is_usable, positions)
    first = lined.ranks[0].outline.column("call", lined.rows[0, positions])
    inputs = {call: run.calls[call].inputs for call in np.unique(first).tolist()}
    empty = [
        call
        for call, tensors in inputs.items()
        if tensors and not all(tensor.elements for tensor in tensors)
    ]
    usable: Rows = positions[~np.isin(first, empty)]
    return usable


def _fit(times: Times, lowest: Times, guesses: Times, highest: Times, inherited: float) -> Clock:
    """At `times`, the offset lay between `lowest` and `highest`, probably near `guesses`."""
    order = np.argsort(times, kind="stable")
    origin = int(times[order[0]])
    at = (times[order] - origin).astype(np.float64)
    # A bound holds for some moment within its collective, and not just at the end of it.
    slack = MOST_DRIFT * np.abs(highest - lowest)[order]
    low, guess, high = lowest[order] - slack, guesses[order], highest[order] + slack
    windows = at // max(_SHORTEST_WINDOW_NS, at[-1] / _MOST_WINDOWS)
    firsts = np.flatnonzero(np.diff(windows, prepend=-1))
    counts = np.diff(firsts, append=len(at))
    knots = _medians(at, firsts, counts)
    floors, ceilings = _highest_floor(at, low, knots), -_highest_floor(at, -high, knots)
    # Where a clock stepped, or collectives were mispaired, a window trusts only itself.
    is_broken = floors > ceilings
    drift = MOST_DRIFT * np.abs(at - np.repeat(knots, counts))
    floors[is_broken] = np.minimum.reduceat(low - drift, firsts)[is_broken]
    ceilings[is_broken] = np.maximum.reduceat(high + drift, firsts)[is_broken]
    typical = _medians(guess[np.lexsort((guess, windows))].astype(np.float64), firsts, counts)
    offsets = np.minimum(np.maximum(typical, floors), ceilings)
    errors = np.maximum(abs(offsets - floors), abs(ceilings - offsets)) + inherited
    return Clock(True, origin, knots, offsets, errors)


def _medians(values: Floats, firsts: Rows, counts: Rows) -> Floats:
    """Of stretches that are each sorted."""
    medians: Floats = (values[firsts + (counts - 1) // 2] + values[firsts + counts // 2]) / 2
    return medians


def _highest_floor(at: Floats, low: Floats, knots: Floats) -> Floats:
    """The best of the lower bounds at the times `at`, each weakened by the drift until a knot."""
    from_earlier = np.maximum.accumulate(low + MOST_DRIFT * at)
    from_later = np.maximum.accumulate((low - MOST_DRIFT * at)[::-1])[::-1]
    floors: Floats = np.maximum(
        from_earlier[at.searchsorted(knots, side="right") - 1] - MOST_DRIFT * knots,
        from_later[at.searchsorted(knots)] + MOST_DRIFT * knots,
    )
    return floors
