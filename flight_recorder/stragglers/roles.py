"""Which ranks do the same work, so that one being slower than the others means something."""

from collections.abc import Hashable, Sequence

import numpy as np

from rankscope.core.collectives import POINT_TO_POINT
from rankscope.core.frames import user_frame
from rankscope.core.run import Rank, Run


def roles(run: Run, ranks: Sequence[Rank]) -> list[list[int]]:
    """Indexes into `ranks`, grouped. A pipeline's stages differ; the replicas of a stage do not."""
    stages = _stages(ranks)
    members: dict[Hashable, list[int]] = {}
    for index, rank in enumerate(ranks):
        members.setdefault((stages[rank.number], _usual_calls(run, rank)), []).append(index)
    return list(members.values())


def _usual_calls(run: Run, rank: Rank) -> Hashable:
    """The lines behind most of its collectives. A barrier in a branch now and then is not one."""
    counts = np.bincount(rank.collectives["stack"])
    frames = (
        user_frame(run.stacks[stack])
        for stack in np.flatnonzero(counts * 2 > counts.max()).tolist()
    )
    return frozenset((frame.file_name, frame.function) for frame in frames if frame)


def _stages(ranks: Sequence[Rank]) -> dict[int, int]:
    """Each rank's place among those that it is linked to by sends and receives."""
    peers = {}
    for rank in ranks:
        rows = rank.collectives
        peers[rank.number] = set(
            np.unique(rows["peer"][np.isin(rows["op"], POINT_TO_POINT)]).tolist()
        )
    stages: dict[int, int] = {}
    for start in peers:
        linked, pending = set(), [] if start in stages else [start]
        while pending:
            linked.add(number := pending.pop())
            pending += (peers[number] & peers.keys()) - linked
        # With a rank missing from the chain, the places of the others are unknown.
        is_whole = all(peers[number] <= peers.keys() for number in linked)
        stages.update(
            {
                number: place if is_whole else -1 - number
                for place, number in enumerate(sorted(linked))
            }
        )
    return stages
