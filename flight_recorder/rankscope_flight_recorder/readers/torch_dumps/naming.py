"""A dump does not hold its rank, so the rank is found among the numbers in the files' names."""

import re
from collections.abc import Callable, Sequence

from rankscope.core.inputs.file_names import MOST_RANKS, rank_label
from rankscope_flight_recorder.readers.torch_dumps.dump import Dump, whole_number

_NUMBER = re.compile("([0-9]+)")
_MOST_NUMBERS = 12

Place = Callable[[str], re.Match[str] | None]
"""Finds the number at one place of any name, such as the last but one."""


def assign_ranks(dumps: Sequence[Dump]) -> None:
    """Sets `rank` and `series` wherever the name, or else the dump's groups, tell the rank."""
    membership = _Membership()
    unplaced = list(dumps)
    # A folder may mix several ways of naming; each round settles the most common one.
    while unplaced and (found := _best_place(unplaced, membership)):
        for dump, match in found.items():
            dump.rank = int(match[1])
            dump.series = dump.name[: match.start(1)] + "*" + dump.name[match.end(1) :]
        unplaced = [dump for dump in unplaced if dump not in found]
    for dump in unplaced:
        possible = membership.possible_ranks(dump)
        if possible and (len(possible) == 1 or len(dumps) == 1):
            dump.rank, dump.series = min(possible), dump.name
        elif len(dumps) == 1:
            dump.rank, dump.series = 0, dump.name


class _Membership:
    """A rank is a member of every group that its dump describes."""

    def __init__(self) -> None:
        self._sets: dict[int, frozenset[int]] = {}

    def _groups(self, dump: Dump) -> list[frozenset[int]]:
        listed = [config.members for config in dump.configs.values() if config.members]
        for members in listed:
            if id(members) not in self._sets:  # dumps share these tuples, which may be long
                self._sets[id(members)] = frozenset(members)
        return [self._sets[id(members)] for members in listed]

    def allows(self, dump: Dump, rank: int) -> bool:
        return 0 <= rank < MOST_RANKS and all(rank in group for group in self._groups(dump))

    def possible_ranks(self, dump: Dump) -> frozenset[int]:
        groups = sorted(self._groups(dump), key=len)
        return groups[0].intersection(*groups[1:]) if groups else frozenset()


def _best_place(dumps: list[Dump], membership: _Membership) -> dict[Dump, re.Match[str]]:
    def ranks_at(place: Place) -> dict[Dump, re.Match[str]]:
        matches = ((dump, place(dump.name)) for dump in dumps)
        return {
            dump: match
            for dump, match in matches
            if match and membership.allows(dump, whole_number(match[1]))
        }

    def merit(found: dict[Dump, re.Match[str]]) -> tuple[int, int]:
        """Process ids and times differ from file to file too, but ranks are the smallest."""
        ranks = {int(match[1]) for match in found.values()}
        return len(ranks), -max(ranks, default=0) if len(ranks) > 1 else 0

    if labelled := ranks_at(_labelled):
        return labelled
    places = [_from_end(index) for index in range(_MOST_NUMBERS)]
    places += [_from_start(index) for index in range(_MOST_NUMBERS)]
    best = max(map(ranks_at, places), key=merit)
    # One number for many files is a job's or a folder's.
    return best if len(best) == 1 or merit(best)[0] > 1 else {}


def _base_start(name: str) -> int:
    return max(name.rfind("/"), name.rfind("\\")) + 1


def _labelled(name: str) -> re.Match[str] | None:
    """torch ends each name with the rank, so any number there comes before the folder's label."""
    label, start = rank_label(name), _base_start(name)
    if label and label.start() < start and _NUMBER.search(name, start):
        return None
    return label


def _from_end(index: int) -> Place:
    def place(name: str) -> re.Match[str] | None:
        numbers = list(_NUMBER.finditer(name))
        return numbers[-1 - index] if index < len(numbers) else None

    return place


def _from_start(index: int) -> Place:
    def place(name: str) -> re.Match[str] | None:
        numbers = list(_NUMBER.finditer(name, _base_start(name)))
        return numbers[index] if index < len(numbers) else None

    return place
