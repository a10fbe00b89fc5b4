"""Finds which groups the dumps mean, and their members."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from rankscope.core.inputs.world_size import is_believable
from rankscope.core.model.collectives import Group
from rankscope.core.model.run import Run
from rankscope.core.text import rank_ranges
from rankscope_flight_recorder.readers.torch_dumps.dump import Config, Dump, LocalGroup


class GroupKey(NamedTuple):
    """Equal in all dumps that mean the same group."""

    name: str
    generation: int
    listing: int
    """An index into the lists of members, since names repeat; 0 where no dump lists them."""


class Groups:
    def __init__(self, dumps: Sequence[Dump]) -> None:
        self._listings: list[tuple[int, ...]] = [()]
        self._listing_of_value: dict[tuple[int, ...], int] = {(): 0}
        self._listing_of_object: dict[int, int] = {}
        for dump in dumps:
            for config in dump.configs.values():
                self._listing(config)
        self.world_size = 1 + max(
            *(dump.rank for dump in dumps), *(max(members, default=0) for members in self._listings)
        )
        self._world_is_listed = any(len(members) == self.world_size for members in self._listings)
        self._world = tuple(sorted(dump.rank for dump in dumps))
        if self._world_is_listed or is_believable(self.world_size, len(dumps)):
            self._world = tuple(range(self.world_size))
        else:
            self.world_size = 0
        self._most_generations: dict[str, int] = defaultdict(int)
        for dump in dumps:
            for name, pg_ids in _pg_ids_by_name(dump).items():
                self._most_generations[name] = max(self._most_generations[name], len(pg_ids))
        self.keys = {dump: self._keys(dump) for dump in dumps}
        """For each of a dump's `groups`."""
        self.users: dict[GroupKey, dict[Dump, LocalGroup]] = defaultdict(dict)
        """The dumps that have an entry in the group."""
        for dump in dumps:
            for key, local in zip(self.keys[dump], dump.groups, strict=True):
                self.users[key][dump] = local

    def intern(self, run: Run, incomparable: Collection[GroupKey]) -> dict[GroupKey, int]:
        keys = sorted(self.users)
        return {key: run.groups.intern(self._group(key, key in incomparable)) for key in keys}

    def _group(self, key: GroupKey, incomparable: bool) -> Group:
        local = next(iter(self.users[key].values()))
        members, inferred = self._listings[key.listing], False
        if local.is_default:
            members, inferred = self._world, not self._world_is_listed
        elif not members:
            members, inferred = tuple(sorted(dump.rank for dump in self.users[key])), True
            # With no name either, one pg_id may stand for different groups on different ranks.
            incomparable = incomparable or not local.name
        description = "default_pg" if local.is_default else local.description
        comparable_from = None if incomparable else 0
        return Group(key.name, members, key.generation, description, inferred, comparable_from)

    def _listing(self, config: Config | None) -> int:
        members = config.members if config else ()
        # Dumps share these tuples, and hashing a long one for each rank would be quadratic.
        if id(members) not in self._listing_of_object:
            index = self._listing_of_value.setdefault(members, len(self._listings))
            self._listings += [members] if index == len(self._listings) else []
            self._listing_of_object[id(members)] = index
        return self._listing_of_object[id(members)]

    def _keys(self, dump: Dump) -> list[GroupKey]:
        pg_ids = _pg_ids_by_name(dump)
        keys = []
        for local in dump.groups:
            if not local.name:
                keys.append(self._unnamed_key(dump, local))
                continue
            # After destroy_process_group the names start again, but the pg_ids go on.
            generation = pg_ids[local.name][local.pg_id]
            if not dump.is_complete:
                generation += self._most_generations[local.name] - len(pg_ids[local.name])
            listing = 0 if local.is_default else self._listing(dump.configs.get(local.name))
            keys.append(GroupKey(local.name, generation, listing))
        return keys

    def _unnamed_key(self, dump: Dump, local: LocalGroup) -> GroupKey:
        """Before format 1.5, a group is the first, second and so on that has its members."""
        listing = self._listing(dump.configs.get(str(local.pg_id)))
        if local.is_default or not listing:
            return GroupKey(str(local.pg_id), 0, 0)
        twins = [
            pg_id for pg_id, config in dump.configs.items() if self._listing(config) == listing
        ]
        name = f"of ranks {rank_ranges(self._listings[listing])}"
        return GroupKey(name, sorted(twins, key=by_number).index(str(local.pg_id)), listing)


def by_number(digits: str) -> tuple[int, str]:
    return len(digits), digits


def _pg_ids_by_name(dump: Dump) -> dict[str, dict[int, int]]:
    """The place of each pg_id among those that bore the name."""
    places: dict[str, dict[int, int]] = defaultdict(dict)
    for local in sorted(dump.groups):
        places[local.name].setdefault(local.pg_id, len(places[local.name]))
    return places
