"""Gives all groups of an attempt one numbering, though its processes joined several worlds."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from rankscope.core.dump.recorded_process import RecordedProcess
from rankscope.core.model.tables import UNKNOWN, Rows

_Numbering = dict[int, int]
"""From a rank in one world to the attempt's rank for that process."""


def renumber_groups(ranks: Mapping[int, RecordedProcess]) -> None:
    """Rewrites the processes' `group` facts, and sets their `peer_numbers`."""
    if all(len(process.worlds) == 1 for process in ranks.values()):
        return
    # Worlds are counted from each process's seat, since one that came later has joined fewer.
    numberings: dict[tuple[int, object], _Numbering] = {}
    for number, process in ranks.items():
        for position in range(len(process.worlds)):
            if (rank := process.worlds[position].rank) is not None:
                numberings.setdefault(_world_key(process, position, number), {})[rank] = number
    generations: dict[object, int] = {}
    for number, process in ranks.items():
        repeats: Counter[object] = Counter()
        for position, world in enumerate(process.worlds):
            world_key = _world_key(process, position, number)
            numbering = numberings.get(world_key, {})
            for group in world.groups:
                group_key = world_key, str(group.get("name")), str(group.get("members"))
                repeats[group_key] += 1
                # Names repeat in each world, so the generation must tell the worlds apart.
                generation = generations.setdefault(
                    (group_key, repeats[group_key]), len(generations)
                )
                group["generation"] = generation
                if any(rank != renumbered for rank, renumbered in numbering.items()):
                    _renumber(group, numbering, process)


def renumber_peers(collectives: Rows, process: RecordedProcess, group_ids: dict[int, int]) -> None:
    """Roots and the other ends of messages, in place. `group_ids` leads to the rows' groups."""
    for local_id, numbering in process.peer_numbers.items():
        in_group = collectives["group"] == group_ids.get(local_id, UNKNOWN)
        peers = collectives["peer"][in_group].tolist()
        collectives["peer"][in_group] = [numbering.get(peer, UNKNOWN) for peer in peers]


def _world_key(process: RecordedProcess, position: int, number: int) -> tuple[int, object]:
    """Processes may each have a world of their own, or split into several."""
    world = process.worlds[position]
    offset = position - process.seat_position
    if offset == 0:
        return 0, None
    return offset, ("alone", number) if world.size == 1 else world.rendezvous


def _renumber(group: dict[str, Any], numbering: _Numbering, process: RecordedProcess) -> None:
    try:
        listed = group["members"]
        members = range(*listed["range"]) if isinstance(listed, dict) else listed
        group["members"] = [numbering[member] for member in members]
        process.peer_numbers[group["id"]] = numbering
    except (KeyError, TypeError, ValueError):
        group["members"] = []  # one of them has left no dump, so the group is not lined up
