"""The notes that this package's sources write and its verdict reads."""

from dataclasses import dataclass

from rankscope.core.model.notes import Note, StackId


@dataclass(frozen=True, kw_only=True)
class SetupBegan(Note):
    """Only a group's members note this, since only they wait."""

    KIND = "setup"
    function: str
    members: list[int] | None = None
    """None stands for all ranks."""
    number: int
    """Among the rank's calls of that function for those members, from 1."""
    place: int | None = None
    """Among all its calls of `new_group` in this world, from 1. torch names the group by that."""
    is_local: bool = False
    """With `use_local_synchronization`, only the members call it, and its place does not matter."""
    stack: StackId = 0


@dataclass(frozen=True, kw_only=True)
class SetupEnded(Note):
    KIND = "setup_done"
    raised: bool = False


@dataclass(frozen=True, kw_only=True)
class CallWhileHandling(Note):
    """The collective just before it was called from an `except` or a `finally`."""

    KIND = "handling"
    error: str
    stack: StackId = 0


@dataclass(frozen=True, kw_only=True)
class StacksRefused(Note):
    KIND = "stacks"
    problem: str
