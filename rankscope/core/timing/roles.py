"""Which ranks do the same work, so that one being slower than the others means something."""

from collections.abc import Hashable, Sequence

import numpy as np

from rankscope.core.model.collectives import POINT_TO_POINT
from rankscope.core.model.frames import user_frame
from rankscope.core.model.run import Rank, Run
from rankscope.core.model.tables import Rows

_MANY_PEERS = 8  # among more, leaving one out changes little


def roles(run: Run, ranks: Sequence[Rank]) -> list[list[int]]:
    """Indexes into `ranks`, grouped. A pipeline's stages differ; the replicas of a stage do not."""
    places = stages(ranks)
    members: dict[Hashable, list[int]] = {}
    for index, rank in enumerate(ranks):
        members.setdefault((places[rank.number], _usual_calls(run, rank)), []).append(index)
    return list(members.values())


def over_peers(values: Rows) -> Rows:
    """Each row less the median of the other rows."""
    if len(values) > _MANY_PEERS:
        excess: Rows = values - np.median(values, axis=0)
        return excess
    return np.array(
        [row - np.median(np.delete(values, at, 0), axis=0) for at, row in enumerate(values)]
    )


def _usual_calls(run: Run, rank: Rank) -> Hashable:
    """The lines behind most of its collectives. A barrier in a branch now and then is not one."""
    counts = np.bincount(rank.collectives["stack"])
    frames = (
        user_frame(run.stacks[stack])
        for stack in np.flatnonzero(counts * 2 > counts.max()).tolist()
    )
    return frozenset((frame.file_name, frame.function) for frame in frames if frame)


def stages(ranks: Sequence[Rank]) -> dict[int, int]:
    """Each rank's place among those that it is linked to by sends and receives."""
    peers, traffic = {}, {}
    for rank in ranks:
        messages = rank.collectives[np.isin(rank.collectives["op"], POINT_TO_POINT)]
        # A message now and then, as of metrics to rank 0, makes no pipeline.
        steps = len(np.unique(rank.collectives["step"]))
        if len(np.unique(messages["step"])) * 2 < steps:
            messages = messages[:0]
        peers[rank.number] = set(np.unique(messages["peer"]).tolist())
        traffic[rank.number] = frozenset(np.unique(messages["stack"]).tolist()), len(messages)
    places: dict[int, int] = {}
    for start in peers:
        linked, pending = set(), [] if start in places else [start]
        while pending:
            linked.add(number := pending.pop())
            pending += (peers[number] & peers.keys()) - linked
        # With a rank missing from the chain, the places of the others are unknown.
        is_whole = all(peers[number] <= peers.keys() for number in linked)
        if is_whole and _is_ring([traffic[number] for number in linked]):
            places.update(dict.fromkeys(linked, 0))
            continue
        places.update(
            {
                number: place if is_whole else -1 - number
                for place, number in enumerate(sorted(linked))
            }
        )
    return places


def _is_ring(traffic: list[tuple[frozenset[int], int]]) -> bool:
    """All exchange as many messages from the same lines, which the ends of a pipeline do not."""
    counts = [count for _, count in traffic]
    is_even = min(counts) >= 0.95 * max(counts) if counts else False
    return len(traffic) > 2 and is_even and len({sites for sites, _ in traffic}) == 1
