"""The notes that the profiler's sources write."""

from dataclasses import dataclass

from rankscope.core.model.notes import Note, StackId


@dataclass(frozen=True, kw_only=True)
class Recompile(Note):
    KIND = "recompile"

    guard: str
    """The guard that failed, in Dynamo's words."""
    stack: StackId
    """One frame: the first line of the compiled function."""
