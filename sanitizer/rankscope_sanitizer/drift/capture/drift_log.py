"""The rings of the `drift` check. The older a check, the fewer of its neighbours are kept."""

import collections
from typing import TYPE_CHECKING

from rankscope.core.capture.rings import RecordRing
from rankscope_sanitizer.drift import records
from rankscope_sanitizer.drift.records import SUM_COLUMNS, SUMS, SUMS_IN_A_ROW, WRITER_COLUMNS

if TYPE_CHECKING:
    from rankscope.core.capture.session import Session


class DriftLog:
    def __init__(self, session: "Session") -> None:
        recorder = session.recorder
        self.slots = RecordRing(recorder, records.SLOTS, records.SLOT_COLUMNS, 8192, kept=True)
        self.new_writers = RecordRing(recorder, records.WRITERS, WRITER_COLUMNS, 2048, kept=True)
        self.writers = RecordRing(recorder, f"{records.WRITERS}/repeats", WRITER_COLUMNS, 1024)
        self._first = RecordRing(recorder, SUMS, SUM_COLUMNS, 1024, kept=True)
        self._first_rows = 0
        self._every = {
            period: RecordRing(recorder, f"{SUMS}/{period}", SUM_COLUMNS, rows)
            for period, rows in ((1, 2048), (32, 1024), (1024, 512))
        }
        self.series_named: collections.Counter[str] = collections.Counter()

    def write_check(self, series: int, check: int, step: int, numbers: list[int]) -> None:
        padded = numbers + [0] * (-len(numbers) % SUMS_IN_A_ROW)
        blocks = len(padded) // SUMS_IN_A_ROW
        rings = [ring for period, ring in self._every.items() if check % period == 0]
        if check < records.FIRST_CHECKS and self._first_rows + blocks <= self._first.capacity:
            self._first_rows += blocks
            rings = [self._first]
        for block in range(blocks):
            sums = padded[block * SUMS_IN_A_ROW : (block + 1) * SUMS_IN_A_ROW]
            for ring in rings:
                ring.push(check, step, series, block, *sums)
