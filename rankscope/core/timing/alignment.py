"""Puts the ranks of different hosts on one clock, using only their collectives.

Nobody finishes an all-reduce before everybody has started it. So each one bounds how far apart
two clocks can be, and a limit on drift carries that bound to the moments before and after it.
"""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rankscope.core.model.collectives import RENDEZVOUS, CollectiveFlag, State
from rankscope.core.model.device_marks import DEVICE_TIME_ERROR_NS
from rankscope.core.model.run import Run
from rankscope.core.model.tables import UNKNOWN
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


def error_between(run: Run, first: int, other: int, time: int) -> float:
    """How far wrong a difference between two ranks' aligned times can be, around `time`."""
    if run.ranks[first].clock_domain == run.ranks[other].clock_domain:
        return 0.0
    clocks = alignment(run)
    return clocks[first].error_at(time) + clocks[other].error_at(time)


def _align(run: Run) -> dict[int, Clock]:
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
        _align_group(run, lined, clocks)
    return {rank.number: clocks.get(rank.clock_domain, Clock(aligned=False)) for rank in run}


def _align_group(run: Run, lined: LinedUp, clocks: dict[object, Clock]) -> None:
    positions = _usable_positions(run, lined)
    if not len(positions):
        return
    starts = np.maximum(lined.column("start", positions), lined.column("issued", positions))
    ends = lined.column("end", positions)
    members: dict[object, list[int]] = {}
    for index, rank in enumerate(lined.ranks):
        members.setdefault(rank.clock_domain, []).append(index)
    known = min(
        members.keys() & clocks.keys(),
        key=lambda domain: (clocks[domain].typical_error, str(domain)),
    )
    last_start = clocks[known].to_common(starts[members[known]].max(0))
    first_end = clocks[known].to_common(ends[members[known]].min(0))
    inherited = float(clocks[known].errors.max(initial=0))
    if (lined.column("flags", positions[:1]) & CollectiveFlag.MARKED).any():
        inherited += 2 * DEVICE_TIME_ERROR_NS
    for domain in members.keys() - clocks.keys():
        own_start, own_end = starts[members[domain]].max(0), ends[members[domain]].min(0)
        clocks[domain] = _fit(
            own_end, own_start - first_end, own_end - first_end, own_end - last_start, inherited
        )


def _usable_positions(run: Run, lined: LinedUp) -> NDArray[np.intp]:
    every = max(1, len(lined.seqs) // _MOST_COLLECTIVES) | 1
    positions = np.arange(len(lined.seqs))[::every]
    usable = np.isin(lined.column("op", positions), RENDEZVOUS)
    usable &= (lined.column("state", positions) == State.DONE) & (
        lined.column("end", positions) > 0
    )
    usable &= np.maximum(lined.column("start", positions), lined.column("issued", positions)) > 0
    positions = positions[usable.all(0)]
    first = lined.ranks[0].collectives["call"][lined.rows[0, positions]]
    inputs = {call: run.calls[call].inputs for call in np.unique(first).tolist()}
    empty = [
        call
        for call, tensors in inputs.items()
        if tensors and not all(tensor.elements for tensor in tensors)
    ]
    return positions[~np.isin(first, empty)]


def _fit(times: Times, lowest: Times, guesses: Times, highest: Times, inherited: float) -> Clock:
    """At `times`, the offset lay between `lowest` and `highest`, probably near `guesses`."""
    order = np.argsort(times)
    origin = int(times[order[0]])
    at = (times[order] - origin).astype(np.float64)
    # A bound holds for some moment within its collective, and not just at the end of it.
    slack = MOST_DRIFT * np.abs(highest - lowest)[order]
    low, guess, high = lowest[order] - slack, guesses[order], highest[order] + slack
    window = max(_SHORTEST_WINDOW_NS, at[-1] / _MOST_WINDOWS)
    knots, offsets, errors = [], [], []
    for inside in np.split(np.arange(len(at)), np.flatnonzero(np.diff(at // window)) + 1):
        knot = float(np.median(at[inside]))
        drift = MOST_DRIFT * np.abs(at - knot)
        floor, ceiling = float((low - drift).max()), float((high + drift).min())
        if (
            floor > ceiling
        ):  # a clock stepped, or collectives were mispaired: trust only this window
            floor, ceiling = float((low - drift)[inside].min()), float((high + drift)[inside].max())
        offset = min(max(float(np.median(guess[inside])), floor), ceiling)
        knots.append(knot)
        offsets.append(offset)
        errors.append(max(abs(offset - floor), abs(ceiling - offset)) + inherited)
    return Clock(True, origin, np.array(knots), np.array(offsets), np.array(errors))
