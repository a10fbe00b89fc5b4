"""What the kernel says that a thread is doing. The watcher records it on the job's host."""

import enum
from dataclasses import dataclass

from rankscope.core.model.notes import Note, StackId


class Blocker(str, enum.Enum):
    """The values are part of the dump format."""

    NOTHING = "nothing"
    """It runs."""
    SLEEP = "sleep"
    POLLING = "polling"
    """It sleeps, and keeps waking up."""
    LOCK = "lock"
    """One of its own process, which may be torch's in a wait for a collective."""
    SHARED_LOCK = "shared lock"
    FILE_LOCK = "file lock"
    SOCKET = "socket"
    PIPE = "pipe"
    STORE = "store"
    """torch's own, at which a rank can only wait for another."""
    OTHER = "other"


@dataclass(frozen=True)
class KernelWait:
    thread: int
    stack: StackId
    """The wait holds for as long as the thread is on that line."""
    blocker: Blocker
    other_end: list[int]
    """The process there and then its ancestors, if it is known to be on this host."""

    @property
    def is_idle(self) -> bool:
        """It does not work, and no child does so for it."""
        return self.blocker in (Blocker.SLEEP, Blocker.POLLING, Blocker.FILE_LOCK)


@dataclass(frozen=True, kw_only=True)
class KernelWaits(Note):
    KIND = "kernel_waits"
    threads: list[KernelWait]
