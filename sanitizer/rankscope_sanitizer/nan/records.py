"""What the `nan` source writes: where a non-finite value began, with one thing that it reached."""

import enum

TABLE = "nan_events"
COLUMNS = (
    "time:tick,step:i4,operator:string,module:string,stack:stack,node:string,forward:stack,"
    "cause:u1,value:u1,before:stack,turned:stack,turned_by:string,lane:string,ordinal:u4,"
    "event:u1,event_value:u1,event_step:i4,event_stack:stack,event_name:string,"
    "event_lane:string,event_ordinal:u4"
)


class Value(enum.IntEnum):
    """The worst in a tensor. The numbers are those of native/values/contents.h."""

    FINITE = 0
    INFINITE = 1
    NAN = 2
    UNMEASURED = 3


class Cause(enum.IntEnum):
    """Where several meet in one operator, the first of these is followed on."""

    MADE = 0
    """From finite inputs."""
    FROM_MASK = 1
    """A NaN from an infinity that was there on purpose."""
    RECEIVED = 2
    COMPILED = 3
    """Like FOUND, in a job whose compiled kernels may have made it."""
    FOUND = 4
    """It was already in a tensor that no operator was seen to fill: data, or unset memory."""
    CONSTANT = 5


class Event(enum.IntEnum):
    WEIGHTS = 0
    LOSS = 1
    READ = 2
    """The job took it out as a Python number or an array."""
    SENT = 3
    AROSE = 4
    """It may never matter, as when the next line masks it."""


HARMS = (Event.WEIGHTS, Event.LOSS, Event.READ)
ON_PURPOSE_IF_INFINITE = (Cause.FOUND, Cause.CONSTANT)
