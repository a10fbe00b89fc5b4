"""Gives the collectives of traced ranks their groups and sequence numbers.

Only a collective that was found on every traced member gets a number that can be compared, so a
trace's edges never look like a skipped call. The others go into a group that compares nothing.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from rankscope.core.model.collectives import Group
from rankscope.core.model.run import Run
from rankscope.core.model.tables import UNKNOWN, Rows
from rankscope_profiler.readers.timeline.collective_arguments import StatedGroup
from rankscope_profiler.readers.timeline.collective_rows import FoundCollectives
from rankscope_profiler.readers.timeline.pairing import Lane, Pairs, pair, signatures

_MOST_ATTEMPTS = 32
_MOST_GROUPS_IN_A_LANE = 4


@dataclass
class _Cluster:
    """Lanes of one group. Each is paired with the first."""

    key: StatedGroup | str
    generation: int
    reference: Lane
    counterparts: dict[int, Rows] = field(default_factory=dict)
    """By rank: its row of COLLECTIVES for each row of the reference."""
    lanes: dict[int, Rows] = field(default_factory=dict)

    def add(self, rank: int, rows: Rows, pairs: Pairs) -> None:
        self.lanes[rank] = rows
        self.counterparts[rank] = np.full(len(self.reference.rows), UNKNOWN)
        self.counterparts[rank][pairs.mine] = rows[pairs.theirs]


def assign_groups(run: Run, found: Mapping[int, FoundCollectives]) -> None:
    lanes = [(rank, *lane) for rank, own in sorted(found.items()) for lane in own.lanes.items()]
    # gloo's groups all share a lane. Each round finds one more of them in what is left.
    for generation in range(_MOST_GROUPS_IN_A_LANE):
        _assign_once(run, found, lanes, generation)
        left = [(rank, key, _unexplained(run, found[rank].rows, rows)) for rank, key, rows in lanes]
        lanes = [
            (rank, key, rows)
            for (rank, key, rows), (*_, before) in zip(left, lanes, strict=True)
            if isinstance(key, str) and 0 < len(rows) < len(before)
        ]


def _assign_once(
    run: Run,
    found: Mapping[int, FoundCollectives],
    lanes: list[tuple[int, StatedGroup | str, Rows]],
    generation: int,
) -> None:
    clusters_of: dict[StatedGroup | None, list[_Cluster]] = {}
    for rank, key, rows in lanes:
        lane = Lane(found[rank].rows[rows], found[rank].numbers[rows], run.rank(rank).process.host)
        clusters = clusters_of.setdefault(key if isinstance(key, StatedGroup) else None, [])
        if not _join(clusters, key, rank, rows, lane):
            clusters.append(_Cluster(key, generation, lane))
            clusters[-1].add(rank, rows, Pairs(np.arange(len(rows)), np.arange(len(rows))))
    for stated, clusters in clusters_of.items():
        for cluster in clusters:
            if generation == 0 or len(cluster.lanes) > 1:
                # Clusters of a stated group would share it, though their numbers do not agree.
                _number(run, found, cluster, comparable=stated is None or len(clusters) == 1)


def _unexplained(run: Run, rows: Rows, lane: Rows) -> Rows:
    """The rows of a lane of whose kind not one was matched."""
    groups, which = np.unique(rows["group"][lane], return_inverse=True)
    comparable = [run.groups[group].comparable_from is not None for group in groups.tolist()]
    kinds = signatures(rows[lane])
    return lane.compress(~np.isin(kinds, kinds[np.take(comparable, which)]))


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
        cluster.generation,
        stated.description,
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
