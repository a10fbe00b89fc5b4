"""What is known of the process behind a rank: where it ran, where it stood, how it ended."""

import enum
from dataclasses import dataclass, field
from typing import NamedTuple

from rankscope.core.model.causes import Cause, Detail
from rankscope.core.model.frames import Stack
from rankscope.core.model.kernel_waits import KernelWait
from rankscope.core.model.tables import UNKNOWN
from rankscope.core.text import shortened


class Capability(enum.Flag):
    """What the evidence on a rank can tell. Analyzers ask this, and never which reader made it."""

    NONE = 0
    HEARTBEAT = enum.auto()
    """The rank's state is known up to `last_seen`, and its ending would have been recorded."""
    SPLITS = enum.auto()
    """An all_to_all without splits is an even one."""
    DEVICE_PROGRESS = enum.auto()
    """The device's marks are current: it has not reached those that have no time."""
    AFTER_FAILURE = enum.auto()
    """It is only written after a failure, so a wait that it shows has lasted too long."""


@dataclass(kw_only=True)
class Process:
    host: str | None = None
    pid: int | None = None
    training_thread: int | None = None
    """Its id, where a framework trains on another thread than the first."""
    device: int | None = None
    clock: str | None = None
    """Ranks with the same value read the same clock."""
    started: int = UNKNOWN
    last_seen: int = UNKNOWN
    """The last heartbeat, or the last thing that the input shows of it."""
    step: int = UNKNOWN
    versions: dict[str, str] = field(default_factory=dict)


class Quote(NamedTuple):
    """A line of a log that a verdict can point to."""

    file: str
    line: int
    text: str

    def __str__(self) -> str:
        return f"{self.file.rpartition('/')[2]}:{self.line}: {shortened(self.text, 200)}"


class Fate(enum.Enum):
    UNKNOWN = "unknown"
    RUNNING = "running"
    DETACHED = "detached"
    """It left the `profile` context, and what it did then is not known."""
    EXITED = "exited"
    EXCEPTION = "exception"
    SIGNAL = "signal"
    VANISHED = "vanished"
    """It is known to have ended and left no record, as after SIGKILL."""


@dataclass(frozen=True)
class InnerError:
    """The innermost of the exceptions that led to the one that ended a rank."""

    error_type: str
    message: str
    stack: Stack = ()
    is_stated: bool = False
    """It was wrapped or named by `raise from`. If not, it was merely being handled."""
    ranks: tuple[int, ...] = ()
    """Where it was raised, if a wrapper such as torch's CheckpointException says so."""


@dataclass(frozen=True)
class Ending:
    fate: Fate = Fate.UNKNOWN
    time: int = UNKNOWN
    stack: Stack = ()
    exit_code: int | None = None
    signal: int | None = None
    """As numbered on Linux."""
    sent_by_parent: bool = False
    """The signal came from the rank's parent, which is its launcher."""
    error_type: str = ""
    message: str = ""
    inner_error: InnerError | None = None
    out_of_memory_kill: bool = False
    stopped_by_us: bool = False
    """`--abort-on-hang` ended it."""
    quotes: tuple[Quote, ...] = ()
    cause: Cause = Cause.NONE
    detail: Detail | None = None
    """`with_cause` in core/inputs/error_messages.py sets both."""

    @property
    def has_failed(self) -> bool:
        if self.fate is Fate.EXITED:
            return bool(self.exit_code)
        return self.fate in (Fate.EXCEPTION, Fate.SIGNAL, Fate.VANISHED)


@dataclass(frozen=True)
class ThreadState:
    """Where a thread was last seen."""

    id: int
    name: str
    stack: Stack
    is_main: bool = False
    since: int = UNKNOWN
    """Every sample from then on found this stack."""
    worker_pid: int | None = None
    """Set if the thread belongs to a child of the rank, such as a DataLoader worker."""
    kernel_wait: KernelWait | None = None
