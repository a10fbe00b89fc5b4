"""The loss and the norms of each step, as `--sanitize training` records them."""

from typing import NamedTuple

import numpy as np

from rankscope.core.model.run import Rank
from rankscope.core.model.tables import Rows, Table

LABELS = {
    "loss": "loss",
    "gradient": "gradient norm",
    "weight": "weight norm",
    "update": "update norm",
    "rate": "learning rate",
    "scale": "loss scale",
}
"""Of each column, in the order in which to show them."""

_HAS_LOSS = 1
STEP_VALUES = Table(
    "training_steps",
    np.dtype(
        [("step", "<i4"), ("flags", "<u4"), ("time", "<i8"), *((name, "<f8") for name in LABELS)]
    ),
)


class Series(NamedTuple):
    """Ordered by step. Of old steps only some are there, and a value may be NaN or infinite."""

    steps: Rows
    times: Rows
    """When each step ended on the host, on the rank's clock."""
    values: Rows


def step_values(rank: Rank) -> dict[str, Series]:
    """By label. What the rank never recorded is absent."""
    rows = rank.table(STEP_VALUES, keep=False)
    rows = rows[np.unique(rows["step"], return_index=True)[1]]
    series = {}
    for name, label in LABELS.items():
        known = rows[rows["flags"] & _HAS_LOSS > 0 if name == "loss" else rows[name] != -1]
        if len(known):
            series[label] = Series(known["step"], known["time"], known[name].astype(np.float64))
    return series
