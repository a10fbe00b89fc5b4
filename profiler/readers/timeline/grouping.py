"""Gives the collectives of traced ranks their groups and sequence numbers.

Only a collective that was found on every traced member gets a number that can be compared, so a
trace's edges never look like a skipped call. The others go into a group that compares nothing.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from rankscope.core.collectives import Group
from rankscope.core.run import Run
from rankscope.core.tables import UNKNOWN, Rows
from rankscope.profiler.readers.timeline.collective_arguments import StatedGroup
from rankscope.profiler.readers.timeline.collective_rows import FoundCollectives
from rankscope.profiler.readers.timeline.pairing import Lane, Pairs, pair

_MOST_ATTEMPTS = 32


@dataclass
class _Cluster:
    """Lanes of one group. Each is paired with the first."""

    key: StatedGroup | str
    reference: Lane
    counterparts: dict[int, Rows] = field(default_factory=dict)
    """By rank: its row of COLLECTIVES for each row of the reference."""
    lanes: dict[int, Rows] = field(default_factory=dict)

    def add(self, rank: int, rows: Rows, pairs: Pairs) -> None:
        self.lanes[rank] = rows
        self.counterparts[rank] = np.full(len(self.reference.rows), UNKNOWN)
        self.counterparts[rank][pairs.mine] = rows[pairs.theirs]


def assign_groups(run: Run, found: Mapping[int, FoundCollectives]) -> None:
    clusters_of: dict[StatedGroup | None, list[_Cluster]] = {}
    for rank, own in sorted(found.items()):
        for key, rows in own.lanes.items():
            lane = Lane(own.rows[rows], own.numbers[rows], run.rank(rank).process.host)
            clusters = clusters_of.setdefault(key if isinstance(key, StatedGroup) else None, [])
            if not _join(clusters, key, rank, rows, lane):
                clusters.append(_Cluster(key, lane))
                clusters[-1].add(rank, rows, Pairs(np.arange(len(rows)), np.arange(len(rows))))
    for stated, clusters in clusters_of.items():
        for cluster in clusters:
            # Clusters of a stated group would share it, though their numbers do not agree.
            _number(run, found, cluster, comparable=stated is None or len(clusters) == 1)


def _join(
    clusters: list[_Cluster], key: StatedGroup | str, rank: int, rows: Rows, lane: Lane
) -> bool:
    # Ranks mostly use the same streams, and the members of small groups are neighbours.
    others = [cluster for cluster in reversed(clusters) if rank not in cluster.lanes]
    for cluster in sorted(others, key=lambda cluster: cluster.key != key)[:_MOST_ATTEMPTS]:
        pairs = pair(cluster.reference, lane, same_group=isinstance(key, StatedGroup))
        if pairs is not None:
            cluster.add(rank, rows, pairs)
            return True
    return False


def _number(
    run: Run, found: Mapping[int, FoundCollectives], cluster: _Cluster, *, comparable: bool
) -> None:
    stated = cluster.key if isinstance(cluster.key, StatedGroup) else StatedGroup(cluster.key)
    group = Group(
        stated.name,
        stated.members or tuple(cluster.lanes),
        description=stated.description,
        members_inferred=not stated.members,
    )
    everywhere = np.all([rows != UNKNOWN for rows in cluster.counterparts.values()], axis=0)
    everywhere &= comparable and len(cluster.lanes) > 1
    for rank, lane in cluster.lanes.items():
        matched = cluster.counterparts[rank][everywhere]
        for rows, of_group in (
            (matched, group),
            (np.setdiff1d(lane, matched), replace(group, comparable_from=None)),
        ):
            if len(rows):
                found[rank].rows["group"][rows] = run.groups.intern(of_group)
                found[rank].rows["seq"][rows] = np.arange(1, len(rows) + 1)
