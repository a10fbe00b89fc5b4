"""What the race check writes into a dump."""

from dataclasses import dataclass

from rankscope.core.model.notes import Note, StackId


@dataclass(frozen=True, kw_only=True)
class NotedAccess:
    name: str
    stack: StackId
    writes: bool
    bytes: tuple[int, int]
    """The first and the end, within the storage."""
    collective: bool
    stream: int | None


@dataclass(frozen=True, kw_only=True)
class RaceNote(Note):
    KIND = "race"
    KEEP = True
    earlier: NotedAccess
    later: NotedAccess
    certain: bool
    reused: bool


@dataclass(frozen=True, kw_only=True)
class LateWait(Note):
    """The wait for a collective that something has already raced with."""

    KIND = "race_wait"
    KEEP = True
    of_stack: StackId
    stack: StackId
