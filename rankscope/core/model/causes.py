"""Why a rank ended, as types. Readers set these, so that no analyzer reads an error's text."""

import enum
from dataclasses import dataclass

from rankscope.core.model.frames import Stack


class Cause(enum.Enum):
    NONE = "none"
    """It has not failed."""
    OWN = "own"
    """An error, a fault or an exit status of its own."""
    LOST_PEER = "lost peer"
    TIMEOUT = "timeout"
    """It gave up waiting for other ranks."""
    STOPPED = "stopped"
    """It was asked to stop."""
    INTERRUPTED = "interrupted"
    """Ctrl-C, which comes from a person and never in answer to another rank's failure."""
    KILLED = "killed"

    @property
    def is_cut_off(self) -> bool:
        return self in (Cause.LOST_PEER, Cause.TIMEOUT)

    @property
    def is_request(self) -> bool:
        return self in (Cause.STOPPED, Cause.INTERRUPTED)


class Symptom(enum.Enum):
    """An error whose meaning is known."""

    SIZES_DIFFER = "sizes differ"
    """The backend noticed that the ranks passed different sizes. Whoever notices may be right."""
    CALLS_DIFFER = "calls differ"
    PARAMETER_SHAPE_DIFFERS = "a parameter's shape differs from rank 0's"
    REDUCTION_UNFINISHED = "DDP's last reduction did not finish"
    DEVICE_FAULT = "device fault"
    PEER_DEVICE_FAULT = "peer device fault"
    """What NVLink makes of another GPU's fault. If no other has one, the link itself is bad."""


@dataclass(frozen=True)
class ParameterCounts:
    """DDP's complaint. It counts ranks within its group, and names the first that differs."""

    rank: int
    count: int
    other_rank: int
    other_count: int


@dataclass(frozen=True)
class WorkerError:
    """A DataLoader raises its worker's error again in the rank."""

    message: str
    stack: Stack


@dataclass(frozen=True)
class WorkerDeath:
    """A DataLoader raises this on whatever line the rank happens to be."""

    was_killed: bool


Detail = Symptom | ParameterCounts | WorkerError | WorkerDeath
