"""The stretches of time in which a rank traced its GPU's kernels."""

import enum

import numpy as np

from rankscope.core.model.tables import Table


class WindowEnd(enum.IntEnum):
    """The numbers are part of the dump format."""

    SCHEDULED = 0
    OVER_BUDGET = 1
    DETACHED = 2
    TERMINATED = 3
    """An exception that nothing caught was ending the process."""


KERNEL_WINDOWS = Table(
    "gpu_windows",
    np.dtype(
        [
            ("opened", "<i8"),
            ("closed", "<i8"),  # launches were no longer traced
            ("ended", "<i8"),  # all of its records were in the dump
            ("events_at_close", "<i8"),
            ("events_at_end", "<i8"),
            ("step", "<i4"),  # the last one in it
            ("cause", "<u4"),  # WindowEnd
        ]
    ),
    ("opened", "closed", "ended", "step"),
)
