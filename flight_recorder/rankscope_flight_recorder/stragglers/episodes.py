"""Stretches of steps in which one rank worked longer than its peers, too steadily for chance."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rankscope.core.model.run import Run
from rankscope.core.model.tables import Rows
from rankscope.core.timing.roles import over_peers, roles
from rankscope.core.timing.step_times import StepTimes
from rankscope_flight_recorder.stragglers.cpu_limits import confinement

LEAST_SHARE = 0.08
"""Of the time. A step is slow on a rank that works this much longer in it than its peers."""
LEAST_COST_NS = 400 * 10**6
FEWEST_SLOW_STEPS = 5
_FEWEST_RARE_DELAYS = 8
_LUCK = 0.8
"""Over n steps, chance explains a further share of this over the root of n."""
_CHANCE_ALLOWED = 0.001
_BEHIND_TO_AHEAD = 6
_APART = 3
"""Delays that differ by this factor do not have the same cause."""


class Episode(NamedTuple):
    row: int
    """The rank's row in the `StepTimes`, like those of its `peers`."""
    peers: list[int]
    has_replicas: bool
    """If not, its peers do other work, and it is compared with its own first steps."""
    columns: Rows
    """Its steps, without those that hold a phase or a pause."""
    excess: Rows
    """For each of them, how much longer it worked than it should have."""
    is_slow: Rows

    @property
    def slow_columns(self) -> Rows:
        columns: Rows = self.columns[self.is_slow]
        return columns

    @property
    def delay(self) -> float:
        """Over the slow steps."""
        return float(self.excess[self.is_slow].sum())

    def quick_columns(self, times: StepTimes) -> Rows:
        return np.setdiff1d(np.flatnonzero(times.is_ordinary), self.slow_columns)


def episodes(run: Run, times: StepTimes) -> Iterator[Episode]:
    columns = np.flatnonzero(times.is_ordinary)
    if len(columns) < FEWEST_SLOW_STEPS:
        return
    work, lengths = times.work[:, columns], times.lengths[:, columns]
    for role in roles(run, times.ranks):
        has_replicas = len(role) > 1
        compared = role if has_replicas else list(range(len(times.ranks)))
        gross = over_peers(work[compared]) if has_replicas else over_first_steps(work)
        # On a crowded host, any rank may be the one that the kernel keeps off the cores.
        noise = np.maximum(over_peers(times.descheduled[compared][:, columns]), 0)
        net = np.where(gross > 0, np.maximum(gross - noise, 0), gross)
        for at in np.flatnonzero(np.maximum(gross, 0).sum(1) >= LEAST_COST_NS).tolist():
            row = compared[at]
            if row not in role:
                continue
            peers = [peer for peer in compared if peer != row]
            is_confined = confinement(times.ranks[row], [times.ranks[peer] for peer in peers])
            excess = gross if is_confined else net
            stretch = slow_stretch(excess[at], lengths[row] - (gross[at] - excess[at]))
            if stretch and not _could_be_chance(excess, at, *stretch):
                inside, is_slow = stretch
                delays = excess[at, inside]
                yield Episode(row, peers, has_replicas, columns[inside], delays, is_slow)


def over_first_steps(work: Rows) -> Rows:
    """What all ranks' work has grown by in proportion, as with longer sequences, is by design."""
    first = np.maximum(np.median(work[:, :FEWEST_SLOW_STEPS], axis=1, keepdims=True), 1)
    growth = work / first
    excess: Rows = work - first * np.maximum(growth - over_peers(growth), 1)
    return excess


def slow_stretch(excess: Rows, lengths: Rows) -> tuple[Rows, Rows] | None:
    """The indexes of its steps, and which of them are slow."""
    # The few largest delays may be pauses, which must neither make an episode nor hide one.
    repeated = np.sort(excess)[-FEWEST_SLOW_STEPS]
    if repeated <= 0:
        return None
    delays = excess.clip(-repeated, repeated)
    longest_repeated = np.sort(lengths)[-FEWEST_SLOW_STEPS]
    inside = np.flatnonzero((excess <= _APART * repeated) & (lengths <= _APART * longest_repeated))
    usual_length = np.median(lengths - np.maximum(excess, 0))
    lengths = np.minimum(lengths - np.maximum(excess, 0), _APART * usual_length) + delays.clip(0)
    inside = inside[_best_stretch((delays - LEAST_SHARE * lengths)[inside])]
    behind = delays[inside].clip(0)
    typical = (behind**2).sum() / max(behind.sum(), 1)  # each weighs itself, so noise counts little
    is_slow = behind > np.maximum(typical / _APART, LEAST_SHARE * lengths[inside])
    slow = inside[is_slow]
    if len(slow) < FEWEST_SLOW_STEPS:
        return None
    is_between = (inside >= slow[0]) & (inside <= slow[-1])
    inside, is_slow = inside[is_between], is_slow[is_between]

    # The fewer the steps, the larger a delay must be before it is more than chance.
    needed = LEAST_SHARE + _LUCK / math.sqrt(len(slow))
    judged = slow if len(slow) >= _FEWEST_RARE_DELAYS and 2 * len(slow) < len(inside) else inside
    ahead = -delays[inside][delays[inside] < -typical / _APART].sum()
    is_real = (
        delays[judged].sum() >= needed * lengths[judged].sum()
        and delays[slow].sum() >= _BEHIND_TO_AHEAD * ahead
        and excess[inside].clip(-repeated).sum() >= LEAST_COST_NS
    )
    return (inside, is_slow) if is_real else None


def _could_be_chance(excess: Rows, at: int, inside: Rows, is_slow: Rows) -> bool:
    """Where every rank is late now and then, one of them is bound to have a bad stretch."""
    rates = (excess > np.median(excess[at, inside[is_slow]]) / 2).mean(1)
    of_peers = np.sort(np.delete(rates, at))[(len(rates) - 2) // 2]
    # If all ranks are alike, the peers of the unluckiest were lucky, and understate the rate.
    usual, observed = float(min(2 * of_peers, rates.mean())), float(is_slow.mean())
    if not 0 < usual < observed:
        return usual > 0
    # Chernoff's bound on the chance of so many slow steps, against the places it could strike.
    outcomes = ((observed, usual), (1 - observed, 1 - usual))
    divergence = sum(p * math.log(p / q) for p, q in outcomes if p)
    return len(is_slow) * divergence < math.log(excess.size / _CHANCE_ALLOWED)


def _best_stretch(gains: Rows) -> slice:
    """The stretch with the largest sum."""
    totals = np.concatenate([[0], np.cumsum(gains)])
    end = int(np.argmax((totals - np.minimum.accumulate(totals))[1:])) + 1
    return slice(int(np.argmin(totals[:end])), end)
