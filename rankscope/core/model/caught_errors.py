"""Exceptions that the job caught and survived."""

from dataclasses import dataclass

from rankscope.core.model.notes import Note, StackId


@dataclass(frozen=True, kw_only=True)
class CaughtError(Note):
    """The stack reaches from the line that raised it up to the frame that caught it."""

    KIND = "caught"
    error_type: str
    message: str = ""
    stack: StackId = 0
