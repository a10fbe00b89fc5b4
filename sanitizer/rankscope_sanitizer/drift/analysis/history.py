"""What one rank recorded of one model, decoded."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rankscope.core.model.run import Rank, Run
from rankscope.core.model.tables import Rows
from rankscope_sanitizer.drift import records
from rankscope_sanitizer.drift.records import SUMS_IN_A_ROW, Kind
from rankscope_sanitizer.tap.reading import table_of

SLOTS = table_of(records.SLOTS, records.SLOT_COLUMNS)
SUMS = table_of(records.SUMS, records.SUM_COLUMNS)
WRITERS = table_of(records.WRITERS, records.WRITER_COLUMNS)
_MOST_NUMBERS = 1 << 24


@dataclass(eq=False)
class History:
    rank: Rank
    series: int
    checks: Rows
    steps: Rows
    numbers: Rows
    """A row for each of `checks`, and a column for each slot."""
    positions: dict[str, int]
    settings: dict[str, int]
    parameters: list[int]

    def column(self, slot: int) -> Rows:
        if slot < self.numbers.shape[1]:
            return self.numbers[:, slot]
        return np.zeros(len(self.checks), np.uint32)

    def writers(self) -> Rows:
        rows = self.rank.table(WRITERS)
        return np.extract(rows["series"] == self.series, rows)


class Copy(NamedTuple):
    """One rank's tensor."""

    history: History
    slot: int
    declared: int

    @property
    def rank(self) -> int:
        return self.history.rank.number


class TensorKey(NamedTuple):
    name: str
    signature: str
    is_buffer: bool


def copies_by_tensor(run: Run) -> dict[TensorKey, list[Copy]]:
    copies: dict[TensorKey, list[Copy]] = {}
    for rank in run:
        for history, slots in _histories(run, rank):
            for _, slot, name, signature, replicas, kind in slots.tolist():
                if kind in (Kind.PARAMETER, Kind.BUFFER):
                    key = TensorKey(run.strings[name], run.strings[signature], kind == Kind.BUFFER)
                    copies.setdefault(key, []).append(Copy(history, slot, replicas))
    return copies


def _histories(run: Run, rank: Rank) -> Iterator[tuple[History, Rows]]:
    if not rank.has(SUMS):
        return
    all_slots, all_sums = rank.table(SLOTS, keep=False), rank.table(SUMS, keep=False)
    for series in np.unique(all_sums["series"]).tolist():
        slots, rows = (
            all_slots[all_slots["series"] == series],
            all_sums[all_sums["series"] == series],
        )
        checks, first, row_of = np.unique(rows["check"], return_index=True, return_inverse=True)
        shape = len(checks), int(rows["block"].max()) + 1, SUMS_IN_A_ROW
        if np.prod(shape) > _MOST_NUMBERS:
            run.leave_out(f"the checksums of rank {rank.number}", "they are damaged")
            continue
        numbers = np.zeros(shape, np.uint32)
        for index in range(SUMS_IN_A_ROW):
            numbers[row_of, rows["block"], index] = rows[f"s{index}"]
        positions, settings = (
            {run.strings[one["name"]]: int(one["slot"]) for one in slots[slots["kind"] == kind]}
            for kind in (Kind.POSITION, Kind.SETTING)
        )
        parameters = slots["slot"][slots["kind"] == Kind.PARAMETER].tolist()
        flat = numbers.reshape(len(checks), -1)
        steps = rows["step"][first]
        yield History(rank, series, checks, steps, flat, positions, settings, parameters), slots
