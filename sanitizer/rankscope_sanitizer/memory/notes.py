"""What the memory sources tell the analyzers, beside their tables."""

import enum
from dataclasses import dataclass, field
from typing import NamedTuple

from rankscope.core.model.notes import Note, StackId


class Keeping(str, enum.Enum):
    DIRECT = "direct"
    GRAPH = "graph"
    """The path leads to tensors whose autograd graph has saved the leaked ones."""
    CYCLE = "cycle"
    NATIVE = "native"
    NODES = "nodes"
    """This and DATA explain growth outside tensors."""
    DATA = "data"


class Keeper(NamedTuple):
    how: Keeping
    path: str
    bytes: int
    objects: int


@dataclass(frozen=True, kw_only=True)
class Keepers(Note):
    """The result of one search of the heap."""

    KIND = "keepers"
    KEEP = True
    found: list[Keeper]


@dataclass(frozen=True)
class GrowingLine:
    stack: StackId
    bytes: int
    objects: int


@dataclass(frozen=True, kw_only=True)
class TracedGrowth(Note):
    """What Python objects and arrays gained while their allocations were traced."""

    KIND = "traced_growth"
    KEEP = True
    lines: list[GrowingLine]
    process_bytes: int
    """What the whole process gained in that time, traced or not."""


@dataclass(frozen=True, kw_only=True)
class WorkerGrowth(TracedGrowth):
    """The same in one DataLoader worker."""

    KIND = "worker_growth"
    loader_stack: StackId
    keepers: list[Keeper] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Descriptors(Note):
    """How many of the open descriptors lead to one kind of thing."""

    KIND = "descriptors"
    KEEP = True
    alike: int
    example: str


@dataclass(frozen=True, kw_only=True)
class DeviceCapacity(Note):
    KIND = "device_memory"
    KEEP = True
    device: int
    total: int
