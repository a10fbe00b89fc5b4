"""The accesses to a device's memory that a later launch could still race with.

They belong to addresses and not to tensors, so they outlive a free and meet the next owner.
"""

import bisect
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field

from rankscope_sanitizer.race.capture.access import Access, Actor, Race
from rankscope_sanitizer.race.capture.stream_order import Clock, StreamOrder
from rankscope_sanitizer.tap.extent import Extent

_MOST_ACCESSES_OF_A_BLOCK = 256


@dataclass(slots=True)
class _Block:
    end: int
    pool: object
    """The stream that allocated it. The allocator only gives it to the same stream again."""
    accesses: list[Access] = field(default_factory=list)
    held_for: list[Clock] | None = None
    """Once it is freed: the work that the allocator lets finish before it reuses the block."""


class DeviceMemory:
    def __init__(self, order: StreamOrder) -> None:
        self._order = order
        self._starts: list[int] = []
        self._blocks: dict[int, _Block] = {}
        self._pools: dict[int, object] = {}
        self._recorded: dict[int, set[object]] = {}

    def allocate(self, base: int, stream: object) -> None:
        self._pools[base] = stream

    def record_stream(self, base: int, stream: object) -> None:
        self._recorded.setdefault(base, set()).add(stream)

    def free(self, base: int) -> None:
        self._pools.pop(base, None)
        streams = self._recorded.pop(base, ())
        block = self._blocks.get(base)
        if block and block.held_for is None:
            block.held_for = [self._order.clock_of(stream) for stream in streams]
            # The autograd engine records streams in C++, where we do not see it.
            block.accesses = [
                access._replace(was_freed=True)
                for access in block.accesses
                if not access.actor.in_backward
            ]

    def launch(self, actor: Actor, touched: Sequence[tuple[Extent, bool]]) -> list[Race]:
        """Adds a launch on `actor.stream`, and returns the races that it takes part in."""
        actor.stamp = self._order.launch(actor.stream)
        blocks = [self._block_of(extent) for extent, _ in touched]
        return [
            race
            for block, (extent, writes) in zip(blocks, touched, strict=True)
            for race in self._add(block, Access(actor, extent, writes))
        ]

    def _add(self, block: _Block, new: Access) -> list[Race]:
        order, stream = self._order, new.actor.stream
        races, kept = [], []
        for old in block.accesses:
            actor = old.actor
            if not actor.is_followed or order.has_finished(actor.stream, actor.stamp):
                continue
            if not order.precedes(actor.stream, actor.stamp, stream):
                if overlap := old.conflict(new):
                    races.append(Race(old, new, overlap))
            elif new.writes >= old.writes and new.extent.covers(old.extent):
                continue  # whatever races with the old one races with the new one too
            kept.append(old)
        block.accesses = [*kept[1 - _MOST_ACCESSES_OF_A_BLOCK :], new]
        return races

    def _block_of(self, extent: Extent) -> _Block:
        start, end = extent.base, extent.base + extent.storage_bytes
        block = self._blocks.get(start)
        if block and block.held_for is None and block.end == end:
            return block
        block = _Block(end, self._pools.get(start))
        for old in self._take_range(start, end):
            # In another stream's pool it has been through cudaFree, which waits for the device.
            if old.held_for is not None and old.pool in (block.pool, None):
                for clock in old.held_for:
                    self._order.host_waits(clock)
                block.accesses += old.accesses
        block.accesses = [
            access
            for access in dict.fromkeys(block.accesses)
            if access.extent.start < end and start < access.extent.end
        ]
        self._insert(start, block)
        return block

    def _take_range(self, start: int, end: int) -> list[_Block]:
        """Removes the blocks that overlap it, and puts back what a freed one has outside it."""
        first = bisect.bisect_left(self._starts, start)
        if first and self._blocks[self._starts[first - 1]].end > start:
            first -= 1
        last = bisect.bisect_left(self._starts, end)
        taken = [(at, self._blocks.pop(at)) for at in self._starts[first:last]]
        del self._starts[first:last]
        for at, block in taken:
            if block.held_for is not None and at < start:
                self._insert(at, dataclasses.replace(block, end=start))
            if block.held_for is not None and end < block.end:
                self._insert(end, dataclasses.replace(block))
        return [block for _, block in taken]

    def _insert(self, start: int, block: _Block) -> None:
        bisect.insort(self._starts, start)
        self._blocks[start] = block
