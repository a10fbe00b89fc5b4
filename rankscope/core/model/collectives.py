"""What a collective is: its operation, its arguments, its group and how far it got."""

import enum
import math
from dataclasses import dataclass
from typing import NamedTuple


class Op(enum.IntEnum):
    """The numbers are part of the dump format."""

    UNKNOWN = 0
    ALL_REDUCE = 1
    BROADCAST = 2
    REDUCE = 3
    ALL_GATHER = 4
    GATHER = 5
    SCATTER = 6
    REDUCE_SCATTER = 7
    ALL_TO_ALL = 8
    BARRIER = 9
    MONITORED_BARRIER = 10
    SEND = 11
    RECV = 12

    @property
    def label(self) -> str:
        return "a collective" if self is Op.UNKNOWN else self.name.lower()


POINT_TO_POINT = (Op.SEND, Op.RECV)
RENDEZVOUS = (Op.ALL_REDUCE, Op.ALL_GATHER, Op.REDUCE_SCATTER, Op.BARRIER)
"""Nobody finishes one of these before everybody has started it, unless it is empty."""


class State(enum.IntEnum):
    """The numbers are part of the dump format."""

    ISSUED = 0
    """The input cannot tell whether it finished, which never means that it hung."""
    UNFINISHED = 1
    """Known not to have finished, but not whether it started."""
    QUEUED = 2
    """The device never got to it."""
    STARTED = 3
    DONE = 4
    FAILED = 5
    """It raised or timed out."""
    RETIRED = 6
    """It finished or timed out, and the input does not say which."""


OPEN_STATES = (State.UNFINISHED, State.QUEUED, State.STARTED)


class CollectiveFlag(enum.IntFlag):
    CAPTURED = 1
    """Issued into a CUDA graph, so it has no sequence number. Each replay has its own row."""
    COALESCED = 2
    ON_DEVICE = 4
    """It runs on an accelerator, so the host does not wait for it."""
    IN_CALL = 8
    """The host has not returned from issuing it: the communicator is new, or the queue is full."""
    MARKED = 16
    """A mark stands before it on the stream. Without a `start`, the device has not reached that."""
    END_MARKED = 32
    HOLDS_STREAM = 64
    """It runs on the stream that issued it, so nothing behind it runs until it ends."""
    FOLLOWED = 128
    """It is on the device whose progress is recorded."""
    REPLAYED = 256
    """A graph's replay runs it. It has the state of the whole graph, and no times once done."""


class TensorSpec(NamedTuple):
    dtype: str
    """torch's name without the prefix, such as `float32`; empty if unknown."""
    shape: tuple[int, ...]

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


class Call(NamedTuple):
    """A collective's arguments. Whatever the input does not give stays empty."""

    inputs: tuple[TensorSpec, ...] = ()
    outputs: tuple[TensorSpec, ...] = ()
    reduce_op: str = ""
    input_splits: tuple[int, ...] = ()
    output_splits: tuple[int, ...] = ()


@dataclass(frozen=True)
class Group:
    """Names repeat, so a group is its name, members and generation together."""

    name: str
    members: tuple[int, ...]
    """Global ranks, in the order of their ranks within the group."""
    generation: int = 0
    description: str = ""
    members_inferred: bool = False
    """The input does not list the members: these are the ranks that were seen in the group."""
    comparable_from: int | None = 0
    """Later sequence numbers mean the same on all members. None: no sequence number does."""

    @property
    def label(self) -> str:
        if self.description in ("", "undefined"):
            return self.name
        if self.description == "default_pg":
            return self.description
        return f"{self.name} ({self.description})"


@dataclass(frozen=True)
class Progress:
    """One rank's last sequence numbers in one group. They outlive the rows that a ring drops."""

    issued: int
    completed: int | None = None
    started: int | None = None
