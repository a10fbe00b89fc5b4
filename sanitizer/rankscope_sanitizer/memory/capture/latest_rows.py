from collections.abc import Sequence
from typing import TYPE_CHECKING

from rankscope.core.capture.rings import RecordRing

if TYPE_CHECKING:
    from rankscope._native.capture import Recorder


class LatestRows:
    """The rows of one moment, written over those of the moment before. Unused rows are zeros."""

    def __init__(self, recorder: "Recorder", name: str, columns: str, capacity: int) -> None:
        self._ring = RecordRing(recorder, name, columns, capacity, kept=True)
        self._blank = (0,) * (columns.count(",") + 1)
        self._written = 0

    def write(self, rows: Sequence[Sequence[int]]) -> None:
        """The most important come first, since those that find no room are left out."""
        rows = [*rows, *[self._blank] * (self._written - len(rows))]
        for number, row in enumerate(rows[: self._ring.capacity], 1):
            if number <= self._written:
                self._ring.replace(number, *row)
            else:
                self._written = self._ring.push(*row)
