"""Apart from the tables, because the recording path must not import numpy before the job does."""

import enum


class SpanKind(enum.IntEnum):
    """The numbers are part of the dump format."""

    USER = 0
    """`rankscope.span`, `record_function` or NVTX."""
    GARBAGE_COLLECTION = 1
    GROUP_SETUP = 2
    """`init_process_group` or `new_group`."""
    COMPILE = 3
    DATA_LOADER = 4
    OPTIMIZER = 5
    OPERATOR = 6
    BACKWARD = 7
    RUNTIME = 8
    """A call into the GPU's runtime or driver: a launch, a copy or a synchronisation."""
    PYTHON = 9
    MODULE = 10
