"""Marks: events on a device's streams, which show how far the device has come."""

import enum


class MarkKind(enum.IntEnum):
    """The numbers are part of the dump format."""

    STEP = 0
    """The end of a step. The mark's `step` already counts it."""
    PROBE = 1
    """Placed by our own thread on a busy stream, when the host has placed none for a while."""
    CALL_BEGIN = 2
    CALL_END = 3
    BACKEND_END = 4
    """The end of an asynchronous call, on the backend's own stream."""
    BEGIN = 5
    END = 6
    """These two enclose any other stretch. Their `label` is for the source that placed them."""


DEVICE_TIME_ERROR_NS = 5 * 10**6
"""The most by which a mark's time is wrong on its host's clock: half the period of polling."""

BACKWARD_LABEL = 2 << 56
REPLAY_LABEL = 3 << 56
"""The top byte of a label names its source."""
