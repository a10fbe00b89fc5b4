"""What the `hashes` source writes, in native/values/hash_rings.cpp.

A step is a STEP_BEGINS row, calls, and a STEP_ENDS row whose `hash` counts the rows before it. A
call is a CALL row, with its site's number in `place` and the hash of its other arguments, and then
a row for each tensor, with its storage in `place`.
"""

import enum

ROWS = "hashes"
ROW_COLUMNS = "step:i4,hash:u4,place:u4,kind:u1,flags:u1,geometry:u2"

SITES = "hash_sites"
SITE_COLUMNS = "stack:stack,name:string,outer:string,module:string,kind:u4,number:u4"
"""`outer` is what the job called, such as `linear` around `addmm`."""


class RowKind(enum.IntEnum):
    CALL = 0
    INPUT = 1
    OUTPUT = 2
    STEP_BEGINS = 3
    STEP_ENDS = 4


class RowFlag(enum.IntFlag):
    UNKNOWN = 1
    WHOLE_STORAGE = 2
    GENERATOR = 4
    """The state of a generator. It is unknown if the operator was given its own."""


class SiteKind(enum.IntEnum):
    """All but the first two are landmarks, which read tensors and compute nothing."""

    OPERATOR = 0
    ALLOCATION = 1
    COLLECTIVE = 2
    """Its CALL row's hash is the same on all ranks that take part."""
    LOSS = 3
    """A backward pass begins."""
    BACKWARD_ENDS = 4
    GRADIENT = 5
    SETTINGS = 6
    """Their hash is in the CALL row."""
    STATE_BEFORE = 7
    STATE_AFTER = 8
    """Both read a buffer, or a parameter and then its optimizer's state, around an update."""
    COMPILED = 9
    """The process has compiled kernels, which write tensors without any operator."""
