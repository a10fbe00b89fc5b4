"""What held a device's memory at one moment."""

from dataclasses import dataclass
from typing import NamedTuple

from rankscope.core.model.frames import Stack
from rankscope.core.model.tables import UNKNOWN


class Holder(NamedTuple):
    stack: Stack
    """Empty for blocks whose allocation was not seen."""
    bytes: int
    blocks: int


@dataclass(frozen=True)
class MemoryState:
    device: int
    allocated: int
    holders: tuple[Holder, ...]
    reserved: int = UNKNOWN
    largest_free: int = UNKNOWN
    """The largest piece of what is reserved and not allocated."""
    time: int = UNKNOWN


@dataclass(frozen=True)
class OutOfMemory:
    """An allocation that failed."""

    state: MemoryState
    requested: int
    stack: Stack
    device_free: int = UNKNOWN
    """What the driver still had."""
    step: int = UNKNOWN
    survived: bool = False
    """The job went on afterwards."""


@dataclass(frozen=True)
class DeviceSnapshot:
    """In `rank.facts`, for each device that a snapshot shows in use."""

    end: MemoryState
    peak: MemoryState
    failure: OutOfMemory | None
