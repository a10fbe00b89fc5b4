"""Decides which collectives of two ranks are the same ones.

Profilers start at different moments and most traces carry no sequence numbers, so counting from
the first is wrong. A pair needs equal arguments and, since nobody leaves a collective before the
other has entered it, intervals that overlap once the difference of the clocks is taken out.
"""

from typing import NamedTuple

import numpy as np

from rankscope.core.model.collectives import POINT_TO_POINT, Op
from rankscope.core.model.tables import UNKNOWN, Rows

_SAME_ARGUMENTS = (Op.ALL_REDUCE, Op.ALL_GATHER, Op.REDUCE_SCATTER, Op.BROADCAST, Op.REDUCE)
_ONE_SIDED = (Op.BROADCAST, Op.REDUCE, Op.GATHER, Op.SCATTER)
_SLACK_NS = 20_000
_MOST_DRIFT = 1e-4
_LEAST_AGREEMENT = 0.9
_FEWEST_TO_FIT_A_CLOCK = 3


class Lane(NamedTuple):
    """Rows of COLLECTIVES that may all be of one group, on one rank."""

    rows: Rows
    numbers: Rows
    host: str | None

    @property
    def signatures(self) -> Rows:
        return signatures(self.rows)


class Pairs(NamedTuple):
    mine: Rows
    theirs: Rows

    def where(self, wanted: Rows) -> "Pairs":
        return Pairs(self.mine[wanted], self.theirs[wanted])


def signatures(rows: Rows) -> Rows:
    """What must be equal on all ranks of a collective, as one number."""
    calls = np.where(np.isin(rows["op"], _SAME_ARGUMENTS), rows["call"], 0)
    return np.asarray(calls.astype(np.int64) << 4 | rows["op"])


def pair(mine: Lane, theirs: Lane, *, same_group: bool) -> Pairs | None:
    """None unless the evidence shows that the two lanes are of one group."""
    numbered = min(mine.numbers.min(), theirs.numbers.min()) >= 0
    anchored = numbered or min(mine.rows["step"].max(), theirs.rows["step"].max()) >= 0
    keys = [
        lane.signatures << 28 | (lane.numbers if numbered else lane.rows["step"]) % (1 << 28)
        for lane in (mine, theirs)
    ]
    if not anchored:
        keys = [mine.signatures, theirs.signatures]
    counted = _in_order(*keys)
    counted = counted.where(~np.isin(mine.rows["op"][counted.mine], POINT_TO_POINT))
    if same_group and numbered:
        return counted
    evidence = counted.where(_can_tell(mine, theirs, counted))
    offset = _clock_offset(mine, theirs, evidence, same_group and anchored)
    agreeing = _overlap(mine, theirs, evidence, offset)
    # One lane can hold several groups' calls. Those of another group overlap only by chance.
    tried = mine.signatures[evidence.mine]
    refuted = _rare_among(tried[agreeing], tried)
    confirmed = np.count_nonzero(agreeing & ~np.isin(tried, refuted))
    enough = _FEWEST_TO_FIT_A_CLOCK if offset and not (same_group and anchored) else 1
    trusted = confirmed >= enough if len(tried) else same_group and anchored
    if trusted:
        counted = counted.where(~np.isin(counted.mine, evidence.mine[~agreeing]))
        if anchored:
            counted = _completed(counted, _by_time(mine, theirs, keys, offset))
        counted = counted.where(~np.isin(mine.signatures[counted.mine], refuted))
        if anchored:
            return counted
    # With nothing to count from, the order may be off by a whole step and still look right.
    timed = _without_chance_pairs(mine, theirs, _by_time(mine, theirs, keys, 0))
    candidates = [counted] * bool(trusted) + [timed] * bool(len(timed.mine))
    most = max((len(pairs.mine) for pairs in candidates), default=0)
    candidates = [pairs for pairs in candidates if 2 * len(pairs.mine) >= most]
    return min(candidates, key=lambda pairs: _spread(mine, theirs, pairs), default=None)


def _rare_among(found: Rows, expected: Rows) -> Rows:
    """The signatures that were found too seldom for how often they were expected."""
    kinds, counts = np.unique(expected, return_counts=True)
    found = np.sort(found)
    hits = np.searchsorted(found, kinds, "right") - np.searchsorted(found, kinds, "left")
    return kinds.compress(hits < _LEAST_AGREEMENT * counts)


def _without_chance_pairs(mine: Lane, theirs: Lane, pairs: Pairs) -> Pairs:
    """While both ranks were traced, at least one of them must have next to no calls left over."""
    found = mine.signatures[pairs.mine]
    rare = []
    for lane, other in ((mine, theirs), (theirs, mine)):
        ends = other.rows["end"][_telling(other)]
        within = (lane.rows["end"] >= ends.min(initial=1 << 62)) & (
            lane.rows["end"] <= ends.max(initial=0)
        )
        rare.append(_rare_among(found, lane.signatures[within & _telling(lane)]))
    return pairs.where(~np.isin(found, np.intersect1d(rare[0], rare[1])))


def _in_order(mine: Rows, theirs: Rows) -> Pairs:
    """Pairs the rows of each key that both have equally often."""
    _, keys = np.unique(np.concatenate([mine, theirs]), return_inverse=True)
    sides = np.split(keys, [len(mine)])
    counts = [np.bincount(side, minlength=keys.max() + 1) for side in sides]
    orders = [np.argsort(side, kind="stable") for side in sides]
    equal = counts[0] == counts[1]
    return Pairs(*(order[equal[side[order]]] for side, order in zip(sides, orders, strict=True)))


def _by_time(mine: Lane, theirs: Lane, keys: list[Rows], offset: int) -> Pairs:
    """Pairs rows of one key that end next to each other, and closer than to any other."""
    rows = [np.flatnonzero(_telling(lane)) for lane in (mine, theirs)]
    key = np.concatenate([keys[0][rows[0]], keys[1][rows[1]]])
    end = np.concatenate([mine.rows["end"][rows[0]] + offset, theirs.rows["end"][rows[1]]])
    order = np.lexsort((end, key))
    is_mine = order < len(rows[0])
    possible = (np.diff(key[order]) == 0) & (is_mine[:-1] != is_mine[1:])
    gaps = np.pad(np.where(possible, np.diff(end[order]), np.inf), 1, constant_values=np.inf)
    at = np.flatnonzero((gaps[1:-1] < gaps[:-2]) & (gaps[1:-1] <= gaps[2:]))
    row = np.concatenate(rows)[order]
    pairs = Pairs(row[at + ~is_mine[at]], row[at + is_mine[at]])
    return pairs.where(_overlap(mine, theirs, pairs, offset))


def _completed(pairs: Pairs, more: Pairs) -> Pairs:
    more = more.where(~np.isin(more.mine, pairs.mine) & ~np.isin(more.theirs, pairs.theirs))
    return Pairs(np.append(pairs.mine, more.mine), np.append(pairs.theirs, more.theirs))


def _telling(lane: Lane) -> Rows:
    """The rows that must overlap with their counterparts."""
    waits = ~np.isin(lane.rows["op"], _ONE_SIDED + POINT_TO_POINT)
    return np.asarray(waits & (lane.rows["end"] != UNKNOWN))


def _can_tell(mine: Lane, theirs: Lane, pairs: Pairs) -> Rows:
    return np.asarray(_telling(mine)[pairs.mine] & _telling(theirs)[pairs.theirs])


def _end_differences(mine: Lane, theirs: Lane, pairs: Pairs) -> Rows:
    return np.asarray(theirs.rows["end"][pairs.theirs] - mine.rows["end"][pairs.mine])


def _clock_offset(mine: Lane, theirs: Lane, pairs: Pairs, certain: bool) -> int:
    """Some offset makes any one pair overlap, so a few pairs get none unless they are certain."""
    if len(pairs.mine) < (1 if certain else _FEWEST_TO_FIT_A_CLOCK):
        return 0
    if (mine.host and mine.host == theirs.host) or _overlap(mine, theirs, pairs, 0).all():
        return 0
    return int(np.sort(_end_differences(mine, theirs, pairs))[len(pairs.mine) // 2])


def _overlap(mine: Lane, theirs: Lane, pairs: Pairs, offset: int) -> Rows:
    one, other = mine.rows[pairs.mine], theirs.rows[pairs.theirs]
    if not len(one):
        return np.zeros(0, bool)
    apart = np.maximum(other["start"] - one["end"] - offset, one["start"] + offset - other["end"])
    drift = _MOST_DRIFT * abs(one["end"] - np.median(one["end"])) if offset else 0
    return np.asarray(apart <= _SLACK_NS + drift)


def _spread(mine: Lane, theirs: Lane, pairs: Pairs) -> float:
    differences = _end_differences(mine, theirs, pairs.where(_can_tell(mine, theirs, pairs)))
    return float(np.mean(abs(differences - np.median(differences))))
