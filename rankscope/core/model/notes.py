"""Notes: rare events that a source describes in JSON, such as the making of a group."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

StackId = int
"""An id of the dump's when written, an index of `Run.stacks` when read.

The reader translates the fields whose names end in "stack", at any depth.
"""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Note:
    """A subclass is the one definition of a kind of note, for its source and its analyzers.

    Released dumps must stay readable, so a field that is added later needs a default.
    """

    KIND: ClassVar[str]
    KEEP: ClassVar[bool] = False
    """It is never overwritten, so there may be only a few. Of other notes, the newest survive."""

    time: int = -1
    step: int = -1
    """Both are set by the recorder."""

    def content(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self)
        del fields["time"], fields["step"]
        return fields


class RawNote(NamedTuple):
    """A note as the dump holds it, with nothing in `data` checked."""

    kind: str
    time: int
    step: int
    data: dict[str, Any]
