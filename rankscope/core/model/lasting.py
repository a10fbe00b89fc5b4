"""What a dump keeps of the events that its rings have overwritten."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from rankscope.core.model.notes import Note
from rankscope.core.model.tables import Table

DIGESTS = Table(
    "digests",
    np.dtype(
        [
            ("seq", "<i8"),  # the last collective in the sums
            ("coverage", "<u8"),  # equal where ranks have summed the same sequence numbers
            ("sum", "<u8"),  # of the signatures, modulo 2^64
            ("weighted", "<u8"),  # of each signature times its sequence number
            ("group", "<i4"),
            ("step", "<i4"),
            ("is_itemized", "?"),  # FIRST_CALLS had not filled up by then
        ]
    ),
)

FIRST_CALLS = Table(
    "first_calls",
    np.dtype(
        [
            ("seq", "<i8"),  # where the group first saw this signature
            ("signature", "<u8"),  # a hash of `text`
            ("group", "<i4"),
            ("step", "<i4"),
            ("stack", "<i4"),
            ("text", "<i4"),
        ]
    ),
)


@dataclass(frozen=True, kw_only=True)
class Reported(Note):
    """The watcher has printed this finding while the job ran."""

    KIND = "reported"
    finding: dict[str, Any]
    """As in the JSON report."""
