"""What the `drift` source writes.

Each model has a *series* of numbered *checks*, one before each of its optimizer steps. A check is
one number for each *slot* of the series, with 0 for "not known".
"""

import enum
from dataclasses import dataclass

from rankscope.core.model.notes import Note, StackId

SLOTS = "drift_slots"
SLOT_COLUMNS = "series:u4,slot:u4,name:string,signature:string,replicas:u4,kind:u4"

SUMS = "drift_sums"
SUMS_IN_A_ROW = 13
SUM_COLUMNS = "check:i4,step:i4,series:u2,block:u2," + ",".join(
    f"s{index}:u4" for index in range(SUMS_IN_A_ROW)
)

FIRST_CHECKS = 8
"""They tell replicas from shards, so they are kept for good."""

WRITERS = "drift_writers"
WRITER_COLUMNS = (
    "check:i4,step:i4,stack:stack,operator:string,calls:u4,first_slot:u4,last_slot:u4,"
    "series:u2,target:u1,is_repeat:u1"
)
"""From `check` on, a line runs `calls` times between each check and the one before it."""


class Kind(enum.IntEnum):
    PARAMETER = 0
    """The checksum of its gradient is in the next slot. `replicas` is 1 more than the lowest rank
    that is known to hold a copy, or 0 if only the values can tell."""
    GRADIENT = 1
    BUFFER = 2
    POSITION = 3
    """How many collectives the rank has issued in a group."""
    SETTING = 4
    """Of the optimizer: the bits of a float32, inverted so that 0.0 is known."""


class Target(enum.IntEnum):
    """What a line wrote to, the most telling first."""

    TENSOR = 0
    GRADIENT = 1
    OPTIMIZER = 2
    OTHER = 3


@dataclass(frozen=True, kw_only=True)
class UnreducedBackward(Note):
    """The last backward pass before an optimizer's step ran no all_reduce, under DDP."""

    KIND = "unreduced_backward"
    KEEP = True

    stack: StackId
