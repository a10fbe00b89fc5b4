"""What one rank recorded of its training, decoded."""

import functools
from typing import NamedTuple

import numpy as np

from rankscope.core.model.run import Rank, Run
from rankscope.core.model.tables import Rows
from rankscope_sanitizer.tap.reading import table_of
from rankscope_sanitizer.training import records

STEPS = table_of(records.STEPS, records.STEP_COLUMNS)
PARAMETERS = table_of(records.PARAMETERS, records.PARAMETER_COLUMNS)
VALUES = table_of(records.VALUES, records.VALUE_COLUMNS)
EVALUATIONS = table_of(records.EVALUATIONS, records.EVALUATION_COLUMNS)
EPOCHS = table_of(records.EPOCHS, records.EPOCH_COLUMNS)


class Parameter(NamedTuple):
    name: str
    dtype: str
    elements: int
    is_loose: bool
    """An optimizer holds it, and no model does."""
    rows: Rows
    """Of VALUES, by step."""

    @property
    def module(self) -> str:
        return self.name if self.is_loose else self.name.rpartition(".")[0]

    def row_at(self, step: int) -> Rows | None:
        rows = self.rows[self.rows["step"] == step]
        return rows[0] if len(rows) else None


class History:
    def __init__(self, run: Run, rank: Rank) -> None:
        self.run = run
        self.rank = rank
        rows = rank.table(STEPS, keep=False)
        # The rings overlap.
        self.steps: Rows = rows[np.unique(rows["step"], return_index=True)[1]]

    def parameters(self) -> list[Parameter]:
        """In the models' order. Not kept, since a thousand ranks' would fill the memory."""
        rows = self.rank.table(VALUES, keep=False)
        keys = rows["slot"].astype(np.int64) << 32 | rows["step"].astype(np.uint32)
        rows = rows[np.unique(keys, return_index=True)[1]]
        strings, parameters = self.run.strings, []
        for slot, name, dtype, is_loose, elements in self.rank.table(PARAMETERS).tolist():
            start, end = np.searchsorted(rows["slot"], [slot, slot + 1])
            if start < end:
                parameters.append(
                    Parameter(
                        strings[name],
                        strings[dtype],
                        max(elements, 1),
                        bool(is_loose),
                        rows[start:end],
                    )
                )
        return parameters

    @functools.cached_property
    def _positions(self) -> dict[int, int]:
        return {step: position for position, step in enumerate(self.steps["step"].tolist())}

    def position_of(self, step: int) -> int | None:
        return self._positions.get(step)

    def row_at(self, step: int) -> Rows | None:
        position = self.position_of(step)
        return None if position is None else self.steps[position]


def histories(run: Run) -> dict[int, History]:
    """Of the ranks that recorded any step. Get it with `run.once`."""
    recorded = (History(run, rank) for rank in run if rank.has(STEPS))
    return {history.rank.number: history for history in recorded if len(history.steps)}


def has(rows: Rows, flag: int) -> Rows:
    is_set: Rows = rows["flags"] & int(flag) != 0
    return is_set


def final_stretch(holds: Rows) -> int:
    """The position from which a condition holds to the end."""
    exceptions = np.flatnonzero(~holds)
    return int(exceptions[-1]) + 1 if len(exceptions) else 0
