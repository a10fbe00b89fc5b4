"""Works out a device's memory at every event of its trace.

Recording often begins mid-run, so only the end is known, and everything is counted back from it.
"""

from typing import Any

import numpy as np

from rankscope.core.model.frames import Stack
from rankscope.core.model.tables import MEMORY, UNKNOWN, Rows
from rankscope_sanitizer.memory.snapshot_content import (
    Block,
    DeviceContent,
    Malformed,
    StackDecoder,
    address_in,
    size_in,
    time_of,
)
from rankscope_sanitizer.memory.states import DeviceSnapshot, Holder, MemoryState, OutOfMemory

_SMALLEST_BLOCK = 512
_FREES = ("free_requested", "free_completed", "free")
_RESERVES = ("segment_alloc", "segment_map")
_RELEASES = ("segment_free", "segment_unmap")


class Replay:
    """Moment 0 lies before the first event, moment n after event n, and the last is the end."""

    def __init__(self, device: int, content: DeviceContent, decoder: StackDecoder) -> None:
        self._device, self._content, self._decoder = device, content, decoder
        self._end = len(content.events) + 1
        lives = _lives(content, self._end)
        self._blocks = [block for _, _, block in lives]
        changes = [0, *map(_reserved_change, content.events), 0]
        total = content.reserved + sum(map(abs, changes)) + sum(one.size for one in self._blocks)
        if total >= 1 << 62:
            raise Malformed("its sizes add up to more than any device has")
        self._born = np.array([born for born, _, _ in lives], np.int64)
        self._freed = np.array([freed for _, freed, _ in lives], np.int64)
        sizes = np.array([block.size for block in self._blocks], np.int64)
        steps = np.zeros(self._end + 2, np.int64)
        np.add.at(steps, self._born, sizes)
        np.subtract.at(steps, self._freed, sizes)
        self._allocated = np.cumsum(steps)[:-1]
        self._reserved = np.maximum(np.cumsum(changes) + (content.reserved - sum(changes)), 0)
        times = [UNKNOWN, *map(time_of, content.events), UNKNOWN]
        self._times = np.maximum.accumulate(np.array(times, np.int64))

    def rows(self) -> Rows:
        """A row for each change whose time is known, and one each for the peak and the end."""
        shown = self._times != UNKNOWN
        shown[1:] &= (np.diff(self._allocated) != 0) | (np.diff(self._reserved) != 0)
        shown[-1] = True
        shown[self._last_peak()] |= self._times[-1] == UNKNOWN  # older torch records no times
        rows = MEMORY.rows(int(shown.sum()))
        rows["time"], rows["device"] = self._times[shown], self._device
        rows["allocated"], rows["reserved"] = self._allocated[shown], self._reserved[shown]
        return rows

    def snapshot(self) -> DeviceSnapshot:
        peak = self._state(self._last_peak())
        return DeviceSnapshot(self._state(self._end), peak, self._failure())

    def _last_peak(self) -> int:
        return self._end - int(np.argmax(self._allocated[::-1]))

    def _failure(self) -> OutOfMemory | None:
        events = self._content.events
        actions = [event.get("action") for event in events]
        if "oom" not in actions:
            return None
        moment = len(actions) - actions[::-1].index("oom")
        event = events[moment - 1]
        return OutOfMemory(
            self._state(moment),
            event["size"] if type(event.get("size")) is int and 0 <= event["size"] < 1 << 64 else 0,
            self._decoder.stack(event.get("frames")),
            size_in(event, "device_free", UNKNOWN),
            survived="alloc" in actions[moment:],
        )

    def _state(self, moment: int) -> MemoryState:
        sizes: dict[Stack, list[int]] = {}
        for index in np.flatnonzero((self._born <= moment) & (moment < self._freed)).tolist():
            block = self._blocks[index]
            sizes.setdefault(self._decoder.stack(block.frames), []).append(block.size)
        return MemoryState(
            self._device,
            int(self._allocated[moment]),
            tuple(Holder(stack, sum(own), len(own)) for stack, own in sizes.items()),
            int(self._reserved[moment]),
            self._content.largest_free if moment >= self._end - 1 else UNKNOWN,
            int(self._times[moment]),
        )


def _lives(content: DeviceContent, end: int) -> list[tuple[int, int, Block]]:
    """Each block, with the first moment at which it is allocated and the first at which not."""
    lives = []
    allocated: dict[int, tuple[int, Block]] = {}
    last_freed: dict[int, int] = {}
    for moment, event in enumerate(content.events, 1):
        action = event.get("action")
        if action != "alloc" and action not in _FREES:
            continue
        address = address_in(event, "addr")
        # Traces give the size that was asked for.
        size = -(-size_in(event, "size") // _SMALLEST_BLOCK) * _SMALLEST_BLOCK
        if address in allocated:
            born, block = allocated.pop(address)
            lives.append((born, moment, block))
        elif action != "alloc" and address not in last_freed:  # each free is there twice
            lives.append((0, moment, Block(size, None)))
        if action == "alloc":
            allocated[address] = moment, Block(size, event.get("frames"))
        else:
            last_freed[address] = moment
    for address, block in content.blocks:
        born, traced = allocated.pop(address, (end if address in last_freed else 0, block))
        lives.append((born, end + 1, Block(block.size, block.frames or traced.frames)))
    # The trace was turned off before these were freed.
    return lives + [(born, end, block) for born, block in allocated.values()]


def _reserved_change(event: dict[str, Any]) -> int:
    action = event.get("action")
    if action in _RESERVES:
        return size_in(event, "size")
    return -size_in(event, "size") if action in _RELEASES else 0
