"""The tables that say what holds a rank's tensors. Its levels over time are in `MEMORY`."""

import numpy as np

from rankscope.core.model.tables import Table

HOLDERS = Table(
    "holders",
    np.dtype(
        [
            ("bytes", "<i8"),
            ("blocks", "<i8"),
            ("sampled_bytes", "<i8"),  # at the last sample, which follows a step
            ("sampled_blocks", "<i8"),
            ("failure_bytes", "<i8"),  # when an allocation last failed
            ("failure_blocks", "<i8"),
            # At the peak of this `number`. For a later peak, `bytes` and `blocks` still hold.
            ("peak_bytes", "<i8"),
            ("peak_blocks", "<i8"),
            ("peak_number", "<i8"),
            ("last_step", "<i4"),  # in which it last allocated
            ("most_blocks_step", "<i4"),  # of the sample at which it first had its most blocks
            ("stack", "<i4"),
            ("device", "<i4"),
        ]
    ),
    ("last_step", "most_blocks_step", "device"),
)
"""The tensors that each stack has allocated and that are still alive."""

PEAKS = Table(
    "peaks",
    np.dtype(
        [
            ("time", "<i8"),
            ("allocated", "<i8"),
            ("step", "<i4"),
            ("device", "<i4"),
            # On the host, where every allocation is seen:
            ("number", "<i8"),
            ("stack", "<i4"),
            # On a device, whose peak came between the reading before and the one at `time`:
            ("earliest", "<i8"),
            ("earliest_step", "<i4"),
            ("part", "u1"),  # StepPart
            ("has_gradients", "u1"),
            ("has_optimizer_state", "u1"),
        ]
    ),
    ("time", "step", "earliest", "earliest_step"),
)
"""The most bytes of tensors that were ever alive at once, for each device."""

ROLES = Table(
    "roles",
    np.dtype(
        [
            ("bytes", "<i8"),
            ("blocks", "<i8"),
            ("peak_bytes", "<i8"),  # on the host, those that were already alive at the peak
            ("unseen_bytes", "<i8"),  # on the host, those in no other table, and not in `bytes`
            ("stack", "<i4"),
            ("step", "<i4"),
            ("device", "<i4"),
            ("role", "u1"),  # Role
        ]
    ),
    ("step",),
)
"""Counted in a step that made a peak. Activations are those that a device's graph has saved."""
