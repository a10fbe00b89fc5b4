"""Which ranks do the same work, so that one being slower than the others means something."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from rankscope.core.model.collectives import POINT_TO_POINT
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


def roles(run: Run, ranks: Sequence[Rank]) -> list[list[int]]:
    """Indexes into `ranks`, grouped. A pipeline's stages differ; the replicas of a stage do not."""
    places = stages(ranks)
    paths = [_usual_paths(run, rank) for rank in ranks]
    # A rank that started the others has more frames outside of the code that they share.
    depth = min((len(path) for rank_paths in paths for path in rank_paths), default=0)
    members: dict[Hashable, list[int]] = {}
    for index, rank in enumerate(ranks):
        callers = frozenset(path[:depth] for path in paths[index])
        members.setdefault((places[rank.number], callers), []).append(index)
    return list(members.values())


def over_peers(values: Rows) -> Rows:
    """Each row less the median of the other rows."""
    if len(values) > _MANY_PEERS:
        excess: Rows = values - np.median(values, axis=0)
        return excess
    return np.array(
        [row - np.median(np.delete(values, at, 0), axis=0) for at, row in enumerate(values)]
    )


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


def _usual_paths(run: Run, rank: Rank) -> set[_CallPath]:
    """Those of most of its collectives. A barrier in a branch now and then is not among them."""
    counts = np.bincount(rank.collectives["stack"])
    paths = set()
    for index in np.flatnonzero(counts * 2 > counts.max()).tolist():
        stack = run.stacks[index]
        if innermost := user_frame(stack):
            frames = [frame for frame in stack if frame.is_user_code] or [innermost]
            paths.add(tuple((frame.file_name, frame.function) for frame in frames))
    return paths


def _traffic(rank: Rank) -> _Traffic:
    messages = rank.collectives[np.isin(rank.collectives["op"], POINT_TO_POINT)]
    steps, firsts = np.unique(messages["step"], return_index=True)
    # A message now and then, as of metrics to rank 0, makes no pipeline.
    if not len(messages) or 2 * len(steps) < len(np.unique(rank.collectives["step"])):
        return _Traffic(frozenset(), frozenset(), 0, 0)
    peers, stacks = (frozenset(np.unique(messages[name]).tolist()) for name in ("peer", "stack"))
    return _Traffic(peers, stacks, int(messages["op"][firsts[len(firsts) // 2]]), len(messages))


def _is_ring(traffic: list[_Traffic]) -> bool:
    """All exchange as many messages from the same lines, which the ends of a pipeline do not."""
    counts = [member.messages for member in traffic]
    is_even = min(counts) >= _EVEN_TRAFFIC * max(counts)
    return len(traffic) > 2 and is_even and len({member.stacks for member in traffic}) == 1
