"""Checks an unpickled snapshot, and sorts its blocks and events by device."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rankscope.core.model.frames import Frame, Stack
from rankscope.core.model.tables import UNKNOWN

_MOST_DEVICES = 1024
_MOST_BYTES = 1 << 48
_LATEST_US = (1 << 63) // 1000
_DEEPEST_STACK = 1024
_LONGEST_NAME = 4096
_PYTHON_FILE = re.compile(r"\.py[cwx]?$|^<.+>")


class Malformed(Exception):
    """Says what is wrong with the snapshot."""


class Block(NamedTuple):
    size: int
    frames: object


@dataclass
class DeviceContent:
    reserved: int = 0
    largest_free: int = 0
    blocks: list[tuple[int, Block]] = field(default_factory=list)
    """The allocated ones, with their addresses."""
    events: list[dict[str, Any]] = field(default_factory=list)


def sort_by_device(snapshot: object, most_items: int) -> dict[int, DeviceContent]:
    """A pickle can use one list many times, so `most_items` bounds the work that it can cause."""
    if isinstance(snapshot, list):  # what `torch.cuda.memory_snapshot()` returns
        snapshot = {"segments": snapshot}
    if not isinstance(snapshot, dict) or "segments" not in snapshot:
        raise Malformed("it has no segments")
    segments = _records(snapshot["segments"], "segments")
    traces = snapshot.get("device_traces") or []
    if not isinstance(traces, list):
        raise Malformed("device_traces is not a list")
    lists = [*traces, *(segment.get("blocks") for segment in segments)]
    if sum(len(one) for one in lists if isinstance(one, list)) > most_items:
        raise Malformed("it repeats its lists more often than a snapshot can")
    devices: dict[int, DeviceContent] = defaultdict(DeviceContent)
    for segment in segments:
        _add_segment(devices[_number(segment, "device", _MOST_DEVICES, 0)], segment)
    for device, trace in enumerate(traces[:_MOST_DEVICES]):
        events = _records(trace, "device_traces")
        if events := [event for event in events if event.get("action") != "snapshot"]:
            devices[device].events = events
    return dict(sorted(devices.items()))


def _add_segment(device: DeviceContent, segment: dict[str, Any]) -> None:
    device.reserved += size_in(segment, "total_size")
    offset = address_in(segment, "address", 0)
    for block in _records(segment.get("blocks"), "blocks"):
        size = size_in(block, "size")
        if block.get("state") == "active_allocated":
            device.blocks.append(
                (address_in(block, "address", offset), Block(size, _frames(block)))
            )
        elif block.get("state") == "inactive":
            device.largest_free = max(device.largest_free, size)
        offset += size


def _frames(block: dict[str, Any]) -> object:
    history = block.get("history")  # where torch 2.0 kept them
    if isinstance(history, list) and history and isinstance(history[0], dict):
        return history[0].get("frames")
    return block.get("frames")


def size_in(record: dict[str, Any], key: str, default: int | None = None) -> int:
    return _number(record, key, _MOST_BYTES, default)


def address_in(record: dict[str, Any], key: str, default: int | None = None) -> int:
    return _number(record, key, 1 << 64, default)


def time_of(event: dict[str, Any]) -> int:
    time = event.get("time_us")
    return time * 1000 if type(time) is int and 0 < time < _LATEST_US else UNKNOWN


def _number(record: dict[str, Any], key: str, limit: int, default: int | None) -> int:
    value = record.get(key)
    if value is None and default is not None:
        return default
    if type(value) is not int or not 0 <= value < limit:
        raise Malformed(f"a record has no valid {key}")
    return value


def _records(value: object, what: str) -> list[dict[str, Any]]:
    if not isinstance(value, list) or not all(isinstance(one, dict) for one in value):
        raise Malformed(f"{what} is not a list of records")
    return value


class StackDecoder:
    """Frames and their lists are shared objects, so each is decoded once, while they are alive."""

    def __init__(self) -> None:
        self._stacks: dict[int, Stack] = {}
        self._frames: dict[int, Frame | None] = {}

    def stack(self, frames: object) -> Stack:
        """Only its Python frames: the C++ ones are those of the allocator and the dispatcher."""
        if not isinstance(frames, list):
            return ()
        if id(frames) not in self._stacks:
            self._stacks[id(frames)] = tuple(
                filter(None, map(self._frame, frames[:_DEEPEST_STACK]))
            )
        return self._stacks[id(frames)]

    def _frame(self, raw: object) -> Frame | None:
        if id(raw) not in self._frames:
            self._frames[id(raw)] = _python_frame(raw) if isinstance(raw, dict) else None
        return self._frames[id(raw)]


def _python_frame(raw: dict[str, Any]) -> Frame | None:
    file, name, line = raw.get("filename"), raw.get("name"), raw.get("line")
    if not isinstance(file, str) or not _PYTHON_FILE.search(file[:_LONGEST_NAME]):
        return None
    line = line if type(line) is int and 0 <= line < 1 << 31 else 0
    return Frame(
        file[:_LONGEST_NAME], line, name[:_LONGEST_NAME] if isinstance(name, str) else "??"
    )
