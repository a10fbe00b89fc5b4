"""What the analyzers of these sanitizers share."""

import numpy as np

from rankscope.core.model.frames import Stack, user_frame
from rankscope.core.model.tables import Table

_IN_TABLE = {"tick": "i8", "string": "i4", "stack": "i4"}

Line = tuple[str, int, str]


def table_of(name: str, ring_columns: str) -> Table:
    pairs = (column.split(":") for column in ring_columns.split(","))
    return Table(name, np.dtype([(key, "<" + _IN_TABLE.get(kind, kind)) for key, kind in pairs]))


def line_of(stack: Stack) -> Line:
    """The user's line, comparable between hosts that keep the code in different folders."""
    frame = user_frame(stack)
    return (frame.file_name, frame.line, frame.function) if frame else ("", 0, "")
