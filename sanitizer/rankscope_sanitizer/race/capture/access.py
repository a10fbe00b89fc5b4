"""Who touched which bytes."""

from dataclasses import dataclass
from typing import NamedTuple

from rankscope_sanitizer.tap.extent import Extent, Overlap


@dataclass(eq=False, slots=True)
class Actor:
    """One call of an operator or a collective."""

    name: str
    stack: int
    step: int
    is_collective: bool = False
    in_backward: bool = False
    stream: object = None
    stamp: int = 0
    """Its number among the launches on its stream."""
    is_followed: bool = True
    """False once its end can no longer be seen, as after its future was taken."""
    was_raced: bool = False


class Access(NamedTuple):
    actor: Actor
    extent: Extent
    writes: bool
    was_freed: bool = False
    """The memory has since gone to another tensor."""

    def conflict(self, other: "Access") -> Overlap:
        if self.actor is other.actor or not (self.writes or other.writes):
            return Overlap.NONE
        return self.extent.overlap(other.extent)


class Race(NamedTuple):
    earlier: Access
    later: Access
    overlap: Overlap
