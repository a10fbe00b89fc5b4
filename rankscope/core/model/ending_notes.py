"""The notes from which a rank's ending is read."""

from dataclasses import dataclass

from rankscope.core.model.notes import Note, StackId


@dataclass(frozen=True, kw_only=True)
class Raised(Note):
    """An exception is ending the rank, or leaving `profile`."""

    KIND = "exception"
    type: str
    message: str
    stack: StackId = 0
    before_exit: bool = False
    """The job caught it, and then asked for an exit with a status other than 0."""
    inner_type: str = ""
    inner_message: str = ""
    inner_stack: StackId = 0
    inner_is_stated: bool = False
    inner_ranks: tuple[int, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Resumed(Note):
    """The job went on after the exception before."""

    KIND = "resumed"


@dataclass(frozen=True, kw_only=True)
class ExitRequested(Note):
    """The job may yet catch it. The header has its stack."""

    KIND = "exit"
    status: int
    message: str = ""


@dataclass(frozen=True, kw_only=True)
class ExecRequested(Note):
    """The process is about to become another program, unless that fails."""

    KIND = "exec"


@dataclass(frozen=True, kw_only=True)
class Ended(Note):
    """The watcher saw that the process is gone."""

    KIND = "ended"
    out_of_memory: bool = False


@dataclass(frozen=True, kw_only=True)
class Aborted(Note):
    """What follows is the work of `--abort-on-hang`."""

    KIND = "aborted"
    threads: tuple[tuple[int, int, int], ...] = ()
    """Each thread's id, its stack's id in the dump, and the tick since which it had that stack."""


@dataclass(frozen=True, kw_only=True)
class Copied(Note):
    """The file is a copy of a live dump, so some records may be torn."""

    KIND = "copied"
