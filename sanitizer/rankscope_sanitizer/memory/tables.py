"""The tables that the memory sources fill. `turn` is explained in usage_log.py."""

import numpy as np

from rankscope.core.model.tables import Table

USAGE = Table(
    "usage",
    np.dtype(
        [
            ("time", "<i8"),
            ("turn", "<i8"),
            ("step", "<i8"),
            ("tensors", "<i8"),  # bytes of host tensors
            ("resident", "<i8"),
            ("anonymous", "<i8"),
            ("shared", "<i8"),
            ("descriptors", "<i8"),
            ("threads", "<i8"),
            ("resident_limit", "<i8"),
            ("shared_limit", "<i8"),
            ("descriptors_limit", "<i8"),
            ("threads_limit", "<i8"),
            ("own_shared", "<i8"),  # the most that the dump itself can add to `shared`
            ("private", "<i8"),  # `anonymous`, with the holes in malloc's heap
            ("free_heap", "<i8"),  # those holes, resident or not
            ("writable", "<i8"),  # private mappings, whether or not their pages are in use
            ("mapped", "<i8"),  # all mappings
            ("device_blocks", "<i8"),  # live allocations on all devices
            # What the latest measured step allocated, on the host and on devices together:
            ("step_turnover", "<i8"),
            ("backward_turnover", "<i8"),
        ]
    ),
    (
        *("private", "free_heap", "writable", "mapped"),
        *("device_blocks", "step_turnover", "backward_turnover"),
    ),
)
"""The process over the whole run, thinned out and in no order."""

WORKER_USAGE = Table(
    "worker_usage",
    np.dtype(
        [
            ("resident", "<i8"),  # private and shared, without files
            ("mapped", "<i8"),
            ("turn", "<i8"),
            ("stack", "<i4"),  # that started the workers
            ("workers", "<i4"),
            ("batches_ahead", "<i4"),  # the most that they make before the rank takes one
        ]
    ),
)
"""The workers of each DataLoader together, at the samples at which they were running."""

_TRACK = np.dtype([("amount", "<i8"), ("turn", "<i8"), ("stack", "<i4"), ("key", "<i4")])

HOST_TRACKS = Table("host_tracks", _TRACK)
"""Bytes of host tensors, for each stack whose bytes kept rising."""

DEVICE_TRACKS = Table("device_tracks", _TRACK)
"""Allocated bytes, with the device as the key."""

DEVICE_STACK_TRACKS = Table("device_stack_tracks", _TRACK)
"""Allocated bytes on all devices for each stack, from when allocator history was turned on."""

OUT_OF_MEMORY = Table(
    "out_of_memory",
    np.dtype(
        [
            ("time", "<i8"),
            ("requested", "<u8"),
            ("allocated", "<i8"),
            ("reserved", "<i8"),
            ("largest_free", "<i8"),
            ("device_free", "<i8"),
            ("stack", "<i4"),
            ("step", "<i4"),
            ("device", "<i4"),
        ]
    ),
    ("reserved", "largest_free", "device_free", "device"),
)
