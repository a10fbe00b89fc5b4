"""The collectives that are in flight on host memory, where any touch before the wait is a race."""

import collections
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from rankscope._native import values
from rankscope_sanitizer.race.capture.access import Access, Actor, Race
from rankscope_sanitizer.race.capture.stream_order import Clock

_MOST_FLIGHTS = 4096


@dataclass(eq=False)
class Flight:
    actor: Actor
    group: "weakref.ref[Any]"
    accesses: list[Access]
    pins: list[Any]
    """They keep the addresses of its storages from being used again."""
    is_functional: bool = False
    waited_for_by_barriers: bool = True
    clock: Clock | None = None
    """Set on a device, where the order of the streams decides."""
    covers: list["Flight"] = field(default_factory=list)
    """Of a barrier: the collectives that it lets finish."""

    def is_over_unseen(self) -> bool:
        from torch.distributed.distributed_c10d import _world

        count_open = getattr(torch._C._distributed_c10d, "_get_work_registry_size", None)  # not 2.4
        if self.is_functional and count_open and not count_open():
            return True  # code that was compiled to C++ waits without an operator
        return self.group() not in _world.pg_map


class Flights:
    def __init__(self) -> None:
        self._open: dict[Flight, None] = {}
        self._by_storage: dict[int, list[tuple[Flight, Access]]] = collections.defaultdict(list)

    def add(self, flight: Flight) -> None:
        self._open[flight] = None
        for access in flight.accesses:
            self._by_storage[access.extent.storage].append((flight, access))
            values.watch_storage(access.extent.storage, True)
        if len(self._open) > _MOST_FLIGHTS:  # the job never waits for them
            self.remove(next(iter(self._open)))

    def remove(self, flight: Flight) -> None:
        self._open.pop(flight, None)
        for storage in {access.extent.storage for access in flight.accesses}:
            others = [
                entry for entry in self._by_storage.pop(storage, ()) if entry[0] is not flight
            ]
            if others:
                self._by_storage[storage] = others
            else:
                values.watch_storage(storage, False)

    def before_barrier(self, group: Any) -> list[Flight]:
        return [
            flight
            for flight in self._open
            if flight.group() is group and flight.waited_for_by_barriers
        ]

    def writing_to(self, storage: int) -> list[Flight]:
        return [flight for flight, access in self._by_storage.get(storage, ()) if access.writes]

    def races(self, accesses: Iterable[Access]) -> list[Race]:
        return [
            Race(earlier, later, overlap)
            for later in accesses
            for flight, earlier in self._by_storage.get(later.extent.storage, ())
            if flight.clock is None
            and (overlap := earlier.conflict(later))
            and not flight.is_over_unseen()
        ]
