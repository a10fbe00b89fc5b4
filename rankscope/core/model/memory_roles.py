"""Apart from the tables, because the recording path must not import numpy before the job does."""

import enum


class Role(enum.IntEnum):
    """What a tensor is for. The numbers are part of the dump format, as are those below."""

    WEIGHTS = 0
    """Parameters, trained or frozen, and buffers."""
    GRADIENTS = 1
    OPTIMIZER_STATE = 2
    ACTIVATIONS = 3
    """All else that a step allocates anew: also batches and an operator's temporaries."""
    OTHER = 4
    """All else that stays, such as DDP's buckets, a dataset or a leak."""


class StepPart(enum.IntEnum):
    """The stretch between two readings of a device's memory."""

    UNKNOWN = 0
    FORWARD = 1
    BACKWARD = 2
    OPTIMIZER = 3
    BEFORE_FIRST_READING = 4
