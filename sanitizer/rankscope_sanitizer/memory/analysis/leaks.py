"""Finds what leaks on one rank."""

import enum
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from rankscope.core.model.frames import Stack
from rankscope.core.model.run import Rank, Run
from rankscope.core.model.tables import HOST_DEVICE, UNKNOWN
from rankscope_sanitizer.memory import tables
from rankscope_sanitizer.memory.analysis.unused_graphs import sums_with_unused_graphs
from rankscope_sanitizer.memory.growth import Growth, steady_growth
from rankscope_sanitizer.memory.history import History
from rankscope_sanitizer.memory.overview import Line, by_line, growing_stacks
from rankscope_sanitizer.memory.states import Holder

_KIB, _MIB = 1 << 10, 1 << 20
_LEAST_IN_TENSORS = 512 * _KIB
_LEAST_IN_PROCESS = 16 * _MIB
"""Interpreters and allocators creep by a few MiB, and give no line to check."""
_HARMLESS_RATE = 1 / 512
"""Of those two amounts, per step: a metric that is kept for each step is no leak."""
_NEVER_HARMLESS = 64


class Place(enum.Enum):
    TENSORS = "tensors"
    OUTSIDE = "memory outside tensors"
    RESIDENT = "resident memory"
    """Where tensors were not recorded."""
    SHARED = "shared memory"


@dataclass(frozen=True)
class Leak:
    history: History
    place: Place
    growth: Growth
    room: int
    """Bytes left below the limit, or UNKNOWN."""
    device: int = HOST_DEVICE
    lines: list[Line] = field(default_factory=list)
    """Those whose tensors grow, fastest first."""
    sums: list[Stack] = field(default_factory=list)
    """Those that may pile up an autograd graph."""

    @property
    def rank(self) -> Rank:
        return self.history.rank

    @property
    def bytes_per_ns(self) -> float:
        return self.growth.per_turn / self.history.turn_ns()


def leaks_of(run: Run, rank: Rank) -> Iterator[Leak]:
    if rank.has(tables.USAGE) and len((history := History(rank)).rows):
        yield from _device_leaks(run, history)
        yield from _host_leaks(run, history)
        least = _LEAST_IN_PROCESS + history.latest("own_shared")
        if growth := history.growth("shared", least):
            yield Leak(history, Place.SHARED, growth, _room(history, "shared"))


def _host_leaks(run: Run, history: History) -> Iterator[Leak]:
    stacks = growing_stacks(run, history, HOST_DEVICE)
    lines, room = _lines(stacks, HOST_DEVICE), _room(history, "resident")
    in_tensors = _tensor_growth(history, stacks)
    if in_tensors:
        yield Leak(history, Place.TENSORS, in_tensors, room, lines=lines)
    if not history.growth("anonymous", _LEAST_IN_PROCESS):
        return
    rows = history.rows[history.rows["anonymous"] >= 0]
    outside = (rows["anonymous"] - rows["tensors"].clip(0)).astype(float)
    growth = steady_growth(rows["turn"].astype(float), outside, _LEAST_IN_PROCESS)
    if not growth or not _matters(growth, _LEAST_IN_PROCESS):
        return
    # Leaked tensors bring their graph along, and pin the free memory between them.
    if not in_tensors or growth.per_turn > 4 * in_tensors.per_turn:
        place = Place.OUTSIDE if history.latest("tensors") >= 0 else Place.RESIDENT
        sums = sums_with_unused_graphs(run, history.rank)
        yield Leak(history, place, growth, room, lines=[] if in_tensors else lines, sums=sums)


def _tensor_growth(history: History, stacks: Mapping[Stack, Growth]) -> Growth | None:
    if stacks:
        most = max(stacks.values(), key=lambda one: one.amount)
        # A buffer whose entries are replaced one by one only moves bytes between lines.
        rate = sum(one.per_turn for one in stacks.values())
        net_rate = rate - history.drain_per_turn(tables.HOST_TRACKS)
        growth = Growth(most.first_turn, most.last_turn, most.turns * net_rate)
        is_net = net_rate >= rate / 4 and history.gain("tensors", growth) >= most.amount / 4
        if is_net and _matters(growth, _LEAST_IN_TENSORS):
            return growth
    total = history.growth("tensors", _LEAST_IN_PROCESS)
    return total if total and _matters(total, _LEAST_IN_PROCESS) else None


def _device_leaks(run: Run, history: History) -> Iterator[Leak]:
    for device, growth in history.growing(tables.DEVICE_TRACKS, "key").items():
        if _matters(growth, _LEAST_IN_TENSORS):
            lines = _lines(growing_stacks(run, history, device), device)
            yield Leak(
                history, Place.TENSORS, growth, _room_on(history.rank, device), device, lines
            )


def _matters(growth: Growth, least: int) -> bool:
    is_fast = growth.amount >= least and growth.per_turn >= least * _HARMLESS_RATE
    return is_fast or growth.amount >= least * _NEVER_HARMLESS


def _lines(stacks: Mapping[Stack, Growth], device: int) -> list[Line]:
    return by_line([Holder(one, int(stacks[one].amount), 0) for one in stacks], device, stacks)


def _room(history: History, column: str) -> int:
    limit = history.latest(f"{column}_limit")
    return max(limit - history.latest(column), 0) if limit >= 0 else UNKNOWN


def _room_on(rank: Rank, device: int) -> int:
    # Reserved bytes, because those between steps leave out the activations.
    reserved = rank.memory["reserved"][rank.memory["device"] == device]
    for note in rank.notes:
        total = note.data.get("total")
        is_its = note.kind == "device_memory" and note.data.get("device") == device
        if is_its and type(total) is int and len(reserved):
            return max(total - int(reserved[-1]), 0)
    return UNKNOWN
