"""Chooses witnesses by the ranks' places, and says which of the others each one speaks for.

A job that stands still has few different places, and the cause is in a rare one. A poor choice
costs only certainty: a rank that nobody speaks for is unseen, and convicts nobody.
"""

import collections
from collections.abc import Hashable, Iterable, Iterator, Mapping

from rankscope.core.model.lookalikes import Lookalikes, WitnessOf
from rankscope.core.model.run import Run
from rankscope_flight_recorder.witnesses.places import Place, Seat, group_key

_Side = tuple[int, int]
"""In a group: how many calls its ranks have issued, and their hash."""

_SIDES_HEARD = 8


class Census:
    def __init__(self, places: Mapping[int, Place]) -> None:
        self._places = places
        self._sides: dict[int, dict[_Side, list[int]]] = {}
        self._awaited_by: dict[int, int] = {}
        for number in sorted(places):
            for seat in places[number].seats:
                self._sides.setdefault(seat.group, {}).setdefault(_side(seat), []).append(number)
            for peer in places[number].peers:
                self._awaited_by.setdefault(peer, number)
        self._usual = {
            group: max(sides, key=lambda side: len(sides[side]))
            for group, sides in self._sides.items()
        }
        self._furthest = {group: max(sides)[0] for group, sides in self._sides.items()}
        classes: dict[Hashable, list[int]] = {}
        for number in sorted(places):
            classes.setdefault(self._class_of(number), []).append(number)
        self._classes = sorted(classes.values(), key=self._urgency)

    def witnesses(self, most: int, of_a_class: int = 8) -> list[int]:
        """First one of each class with the ranks that it depends on, then more of each class."""
        chosen = dict.fromkeys(self._liveliest_device())
        seeds = [ranks[nth] for nth in range(of_a_class) for ranks in self._classes if ranks[nth:]]
        for seed in seeds:
            pending = collections.deque([seed])
            followed = set()
            # A long chain of waits must leave room for the other classes.
            limit = min(most, len(chosen) + max(1, most // 2))
            while pending and len(chosen) < limit:
                number = pending.popleft()
                if number not in followed:
                    followed.add(number)
                    chosen[number] = None
                    pending += self._related(number, {*chosen, *pending})
        return sorted(chosen)

    def lookalikes(self, run: Run) -> Lookalikes:
        """`run` holds the witnesses. One that has moved since its digest speaks for nobody."""
        groups = {group_key(group): index for index, group in enumerate(run.groups)}
        steady = {
            number
            for number in run.ranks.keys() & self._places.keys()
            if self._is_unchanged(run, number, groups)
        }
        in_place = _witness_of(self._classes, steady, run)
        in_group = {}
        for key in groups.keys() & self._sides.keys():
            alike = _witness_of(self._sides[key].values(), steady, run)
            # It may have made the same calls and then died, which no witness would show.
            in_group[groups[key]] = {rank: alike[rank] for rank in alike if rank in in_place}
        compared_from = {
            (groups[seat.group], number): seat.compared_from
            for number in steady
            for seat in self._places[number].seats
        }
        return Lookalikes(in_place, in_group, compared_from=compared_from)

    def _is_unchanged(self, run: Run, number: int, groups: Mapping[int, int]) -> bool:
        progress = run.ranks[number].progress
        return all(
            (index := groups.get(seat.group)) in progress and progress[index].issued == seat.issued
            for seat in self._places[number].seats
        )

    def _class_of(self, number: int) -> Hashable:
        place = self._places[number]
        is_behind = any(seat.issued < self._furthest[seat.group] for seat in place.seats)
        is_odd = any(
            _side(seat) != (usual := self._usual[seat.group])
            and len(sides := self._sides[seat.group]) > 1
            and len(sides[_side(seat)]) < len(sides[usual])
            for seat in place.seats
        )
        return place.state, is_behind, is_odd, number in self._awaited_by

    def _urgency(self, ranks: list[int]) -> tuple[bool, bool, int]:
        place = self._places[ranks[0]]
        return not place.has_failed, place.is_waiting, len(ranks)

    def _liveliest_device(self) -> list[int]:
        """While any device moves there is no hang."""
        still_for = [
            (place.device_still_ns, number)
            for number, place in self._places.items()
            if place.device_still_ns is not None
        ]
        return [min(still_for)[1]] if still_for else []

    def _related(self, number: int, chosen: set[int]) -> Iterator[int]:
        """Whom it waits for, one rank that waits for it, and each side of its groups."""
        place = self._places[number]
        for peer in (*place.peers, self._awaited_by.get(number)):
            if peer is not None and peer in self._places and peer not in chosen:
                yield peer
        for seat in place.seats:
            sides = self._sides[seat.group]
            largest = sorted(sides, key=lambda side: -len(sides[side]))[:_SIDES_HEARD]
            for side in dict.fromkeys([min(sides), *largest]):
                if chosen.isdisjoint(sides[side]):
                    yield sides[side][0]


def _side(seat: Seat) -> _Side:
    return seat.issued, seat.calls


def _witness_of(classes: Iterable[list[int]], witnesses: set[int], run: Run) -> WitnessOf:
    witness_of = {}
    for ranks in classes:
        witness = next((number for number in ranks if number in witnesses), None)
        if witness is not None:
            witness_of.update({number: witness for number in ranks if number not in run.ranks})
    return witness_of
