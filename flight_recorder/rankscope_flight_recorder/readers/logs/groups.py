"""Sorts the timeouts and counters of a log into process groups."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from rankscope.core.model.collectives import Group
from rankscope_flight_recorder.readers.logs.evidence import Counters, GroupLabel, Work

Sighting = tuple[int, Work | Counters]
"""What a global rank logged."""

_DEFAULT = GroupLabel("0", "default_pg")
_UNNAMED = "unknown"
_MOST_STRIDES = 128


@dataclass
class LoggedGroup:
    group: Group
    works: dict[int, list[Work]] = field(default_factory=dict)
    counters: dict[int, Counters] = field(default_factory=dict)

    @functools.cached_property
    def counts_sends(self) -> bool:
        return any(work.counts_sends for works in self.works.values() for work in works)


def find_groups(
    sightings: Sequence[Sighting], world_size: int, world_is_stated: bool
) -> Iterator[LoggedGroup]:
    """`world_size` is 0 if it is not known."""
    generations = itertools.count()  # names repeat, and the members are only those that were seen
    for label, labelled in _by_label(sightings).items():
        for part in _split_twins(labelled):
            generation = 0 if label.is_default else next(generations)
            ranks = sorted({rank for rank, _ in part})
            is_whole_world = (
                world_size > 0
                and all(rank == seen.group_rank for rank, seen in part)
                and (label.is_default or 2 * len(ranks) > world_size)
            )
            members = tuple(range(world_size) if is_whole_world else ranks)
            inferred = not (label.is_default and is_whole_world and world_is_stated)
            logged = LoggedGroup(
                Group(label.name, members, generation, label.description, inferred)
            )
            for rank, seen in part:
                if isinstance(seen, Work):
                    logged.works.setdefault(rank, []).append(seen)
                else:
                    logged.counters.setdefault(rank, seen)
            yield logged


def _by_label(sightings: Sequence[Sighting]) -> dict[GroupLabel, list[Sighting]]:
    labels_at: dict[int, set[GroupLabel]] = defaultdict(set)
    for _, seen in sightings:
        if seen.group and _number(seen) > 0:
            labels_at[_number(seen)].add(_DEFAULT if seen.group.is_default else seen.group)
    found: dict[GroupLabel, list[Sighting]] = defaultdict(list)
    for rank, seen in sightings:
        label = seen.group
        if label is None and len(labels_at[_number(seen)]) == 1:
            (label,) = labels_at[_number(seen)]
        # With no label, only equal numbers suggest one group. Others must never be compared.
        label = label or GroupLabel(_UNNAMED, number=_number(seen))
        found[_DEFAULT if label.is_default else label].append((rank, seen))
    return found


def _number(seen: Work | Counters) -> int:
    return seen.seq if isinstance(seen, Work) else seen.completed + 1


def _split_twins(sightings: list[Sighting]) -> list[list[Sighting]]:
    """Where two ranks have one place in a group, its label stands for several groups.

    Such groups are evenly spaced ranks, so the spacing that needs the fewest of them is right.
    """
    places = {(seen.group_rank, rank) for rank, seen in sightings}
    if len(places) == len({group_rank for group_rank, _ in places}):
        return [sightings]

    def first_members(stride: int) -> set[int]:
        return {rank - stride * group_rank for group_rank, rank in places}

    stride = min(range(1, _MOST_STRIDES + 1), key=lambda stride: len(first_members(stride)))
    parts: dict[int, list[Sighting]] = defaultdict(list)
    for rank, seen in sightings:
        parts[rank - stride * seen.group_rank].append((rank, seen))
    return [parts[first] for first in sorted(parts)]
