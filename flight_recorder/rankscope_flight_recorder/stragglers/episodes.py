"""Stretches of steps in which one rank worked longer than its peers, too steadily for chance."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rankscope.core.model.run import Run
from rankscope.core.model.tables import Rows
from rankscope_flight_recorder.stragglers.roles import roles
from rankscope_flight_recorder.stragglers.step_times import StepTimes

_SLOW_SHARE = 0.08
"""A step is slow on a rank if that share of it went by while only this rank was working."""
_FEWEST_SLOW_STEPS = 5
_LEAST_COST_NS = 400 * 10**6
_BASELINE_STEPS = 5
_CHANCE_ALLOWED = 0.001
_OUTLIERS = 2  # a checkpoint or a compile


class Episode(NamedTuple):
    row: int
    """The rank's row in the `StepTimes`."""
    peers: list[int]
    first: int
    last: int
    cost: float
    share: float
    is_slow: Rows
    """For each step from `first` to `last`, whether it bears much of the cost."""


def episodes(run: Run, times: StepTimes) -> Iterator[Episode]:
    lengths = times.end - times.start
    work = lengths - times.waiting
    everyone = list(range(len(times.ranks)))
    # A stage that has no replica can only be compared with what it used to take.
    growth = work - np.median(work[:, :_BASELINE_STEPS], axis=1, keepdims=True)
    slowdown = np.maximum(
        lengths - np.median(lengths[:, :_BASELINE_STEPS], axis=1, keepdims=True), 0
    )
    for role in roles(run, times.ranks):
        peers = role if len(role) > 1 else everyone
        excess = _over_peers((work if len(role) > 1 else growth)[peers])
        noise = np.maximum(_over_peers(times.descheduled[peers]), 0)
        excess = np.where(excess > 0, np.maximum(excess - noise, 0), excess)
        # It costs the job only as much as the others then waited.
        excess = np.minimum(
            excess, times.waiting[peers].max(0) if len(role) > 1 else slowdown[peers]
        )
        for index in role:
            at = peers.index(index)
            if found := _episode(excess[at], lengths[index] - np.minimum(noise[at], work[index])):
                episode = Episode(index, [one for one in peers if one != index], *found)
                if not _could_be_chance(episode, excess, at):
                    yield episode


def _could_be_chance(episode: Episode, excess: Rows, at: int) -> bool:
    """Where every rank is late now and then, one of them is bound to have a bad stretch."""
    delay = np.median(excess[at, episode.first : episode.last + 1][episode.is_slow])
    rates = (excess > delay / 2).mean(1)
    of_peers = np.sort(np.delete(rates, at))[(len(rates) - 2) // 2]
    # If all ranks are alike, the peers of the unluckiest were lucky, and understate the rate.
    usual, own = float(min(2 * of_peers, rates.mean())), float(episode.is_slow.mean())
    if not 0 < usual < own:
        return usual > 0
    # Chernoff's bound on the chance of so many slow steps, against the places it could strike.
    divergence = sum(p * math.log(p / q) for p, q in ((own, usual), (1 - own, 1 - usual)) if p)
    return len(episode.is_slow) * divergence < math.log(excess.size / _CHANCE_ALLOWED)


def _over_peers(values: Rows) -> Rows:
    """Each row less the median of the other rows."""
    if len(values) > 8:  # then leaving one out changes little
        excess: Rows = values - np.median(values, axis=0)
        return excess
    return np.array(
        [row - np.median(np.delete(values, at, 0), axis=0) for at, row in enumerate(values)]
    )


def _episode(excess: Rows, lengths: Rows) -> tuple[int, int, float, float, Rows] | None:
    if np.maximum(excess, 0).sum() < _LEAST_COST_NS:
        return None
    first, last = _best_stretch(
        np.minimum(excess, np.sort(excess)[-_OUTLIERS - 1 :][0]) - _SLOW_SHARE * lengths
    )
    # A little noise just before or after the episode is no part of it.
    inside = excess[first : last + 1]
    marked = np.flatnonzero(inside >= np.percentile(inside, 75) / 4)
    first, last = (
        (first + int(marked[0]), first + int(marked[-1])) if len(marked) else (first, last)
    )
    excess, within = excess[first : last + 1], lengths[first : last + 1]
    slow_steps = int((excess > _SLOW_SHARE * within).sum())
    if slow_steps < _FEWEST_SLOW_STEPS or len(within) * 20 < len(lengths):
        return None
    ordinary = np.argsort(excess)[:-_OUTLIERS]
    ahead, behind = -excess[ordinary].clip(max=0).sum(), excess[ordinary].clip(min=0).sum()
    # The fewer the steps, the larger a delay must be before it is more than chance.
    needed = _SLOW_SHARE + 0.8 / math.sqrt(slow_steps)
    cost = float(excess.sum())
    if (
        behind - ahead < needed * within[ordinary].sum()
        or behind < 6 * ahead
        or cost < _LEAST_COST_NS
    ):
        return None
    delays = excess[ordinary].clip(min=0)
    typical = (delays**2).sum() / delays.sum()  # each weighted by itself, so noise counts little
    is_slow = excess > typical / 3
    if is_slow.sum() < _FEWEST_SLOW_STEPS:
        return None
    return first, last, cost, cost / float(within.sum()), is_slow


def _best_stretch(gains: Rows) -> tuple[int, int]:
    """The first and last index of the stretch with the largest sum."""
    totals = np.concatenate([[0], np.cumsum(gains)])
    end = int(np.argmax((totals - np.minimum.accumulate(totals))[1:])) + 1
    return int(np.argmin(totals[:end])), end - 1
