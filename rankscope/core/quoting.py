"""A frame as evidence: where it is, and what the source says there."""

from typing import NamedTuple

from rankscope.core.model.frames import Frame, Stack, user_frame
from rankscope.core.model.run import Rank
from rankscope.core.source_lines import source_line
from rankscope.core.text import shortened

_LONGEST_SOURCE = 70


class QuotedLine(NamedTuple):
    """Two cells of a table of evidence. Either is empty if it is not known."""

    place: str
    source: str


def quote_frame(frame: Frame | None, rank: Rank) -> QuotedLine:
    if frame is None:
        return QuotedLine("", "")
    # Python read the file at the start, so an edit while the job ran moved the lines too.
    read_at = rank.process.started if rank.process.started > 0 else rank.process.last_seen
    return QuotedLine(str(frame), shortened(source_line(frame, read_at), _LONGEST_SOURCE))


def quote_stack(stack: Stack, rank: Rank) -> QuotedLine:
    """The user's line in the stack."""
    return quote_frame(user_frame(stack), rank)
