"""Which ranks do the same work, so that one being slower than the others means something."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from rankscope.core.model.columns import count_distinct, is_message
from rankscope.core.model.frames import user_frame
from rankscope.core.model.run import Rank, Run
from rankscope.core.model.tables import Rows

_MANY_PEERS = 8  # among more, leaving one out changes little
_EVEN_TRAFFIC = 0.95

_CallPath = tuple[tuple[str, str], ...]
"""The user's files and functions that led to a call, the innermost first."""


class _Traffic(NamedTuple):
    """A rank's sends and receives."""

    peers: frozenset[int]
    stacks: frozenset[int]
    first_op: int
    """In a step. It tells the two ends of a pipeline apart."""
    messages: int


_NO_TRAFFIC = _Traffic(frozenset(), frozenset(), 0, 0)


def roles(run: Run, ranks: Sequence[Rank]) -> list[list[int]]:
    """Indexes into `ranks`, grouped. A pipeline's stages differ; the replicas of a stage do not."""
    places = stages(ranks)
    usual_stacks = [_usual_stacks(rank) for rank in ranks]
    paths = {stacks: _paths(run, stacks) for stacks in set(usual_stacks)}
    # A rank that started the others has more frames outside of the code that they share.
    depth = min((len(path) for rank_paths in paths.values() for path in rank_paths), default=0)
    callers = {stacks: frozenset(path[:depth] for path in paths[stacks]) for stacks in paths}
    members: dict[Hashable, list[int]] = {}
    for index, rank in enumerate(ranks):
        members.setdefault((places[rank.number], callers[usual_stacks[index]]), []).append(index)
    return list(members.values())


def over_peers(values: Rows) -> Rows:
    """Each row less the median of the other rows."""
    if len(values) > _MANY_PEERS:
        excess: Rows = values - _medians(values)
        return excess
    return np.array(
        [row - np.median(np.delete(values, at, 0), axis=0) for at, row in enumerate(values)]
    )


def _medians(values: Rows) -> Rows:
    """Of each column. `numpy.median` takes several times as long along this axis."""
    ordered = values.T.copy()
    ordered.sort()
    medians: Rows = (ordered[:, (len(values) - 1) // 2] + ordered[:, len(values) // 2]) / 2
    return medians


def stages(ranks: Sequence[Rank]) -> dict[int, int]:
    """Each rank's place among those that sends and receives link it to. Below 0 if unknown."""
    traffic = {rank.number: _traffic(rank) for rank in ranks}
    places: dict[int, int] = {}
    for start in traffic:
        if start in places:
            continue
        linked, pending = set(), [start]
        while pending:
            linked.add(number := pending.pop())
            pending += (traffic[number].peers & traffic.keys()) - linked
        if not all(traffic[number].peers <= traffic.keys() for number in linked):
            places.update({number: -1 - number for number in linked})  # a link is missing
        elif _is_ring([traffic[number] for number in linked]):
            places.update(dict.fromkeys(linked, 0))
        else:
            # The clients of one server are alike.
            seen: dict[Hashable, int] = {}
            for number in sorted(linked):
                places[number] = seen.setdefault(traffic[number][:3], len(seen))
    return places


def _usual_stacks(rank: Rank) -> tuple[int, ...]:
    """Those of most of its collectives. A barrier in a branch now and then is not among them."""
    counts = np.bincount(rank.outline.kinds["stack"], rank.outline.facts["count"])
    return tuple(np.flatnonzero(counts * 2 > counts.max()).tolist())


def _paths(run: Run, stacks: tuple[int, ...]) -> set[_CallPath]:
    paths = set()
    for index in stacks:
        stack = run.stacks[index]
        if innermost := user_frame(stack):
            frames = [frame for frame in stack if frame.is_user_code] or [innermost]
            paths.add(tuple((frame.file_name, frame.function) for frame in frames))
    return paths


def _traffic(rank: Rank) -> _Traffic:
    outline = rank.outline
    messages = outline.where(is_message(outline.kinds))
    if not len(messages):
        return _NO_TRAFFIC
    steps, firsts = np.unique(outline.column("step", messages), return_index=True)
    # A message now and then, as of metrics to rank 0, makes no pipeline.
    if 2 * len(steps) < count_distinct(outline.column("step")):
        return _NO_TRAFFIC
    kinds = outline.kinds[is_message(outline.kinds)]
    peers, stacks = (frozenset(kinds[name].tolist()) for name in ("peer", "stack"))
    first_op = int(outline.kind(messages[firsts[len(firsts) // 2]])["op"])
    return _Traffic(peers, stacks, first_op, len(messages))


def _is_ring(traffic: list[_Traffic]) -> bool:
    """All exchange as many messages from the same lines, which the ends of a pipeline do not."""
    counts = [member.messages for member in traffic]
    is_even = min(counts) >= _EVEN_TRAFFIC * max(counts)
    return len(traffic) > 2 and is_even and len({member.stacks for member in traffic}) == 1
