"""What a dump says of the rank's device: how far it came, and the error that it met."""

import dataclasses

from rankscope.core.dump.recorded_process import RecordedProcess
from rankscope.core.inputs.error_messages import with_cause
from rankscope.core.model.causes import Symptom
from rankscope.core.model.notes import Note
from rankscope.core.model.process import Ending, Fate
from rankscope.core.model.run import Rank
from rankscope.core.model.signals import SIGABRT
from rankscope.core.model.tables import UNKNOWN, Rows

_POLLS_STALE_AFTER_NS = 2 * 10**9


@dataclasses.dataclass(frozen=True, kw_only=True)
class NativeError(Note):
    """A C++ exception that nothing caught."""

    KIND = "native_error"
    message: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeviceError(Note):
    """Our own query of the device failed."""

    KIND = "device_error"
    message: str


def marks_are_current(process: RecordedProcess, rank: Rank) -> bool:
    """Polling stops in a graph's capture, at the device's first error, and if a query blocks."""
    polled = process.clock.time(process.dump.header.device_polled_at)
    end = rank.ending.time if rank.ending.time > 0 else rank.process.last_seen
    has_stopped = polled < 0 or end - polled > _POLLS_STALE_AFTER_NS
    return not has_stopped and not rank.notes_of(DeviceError)


def marks_as_they_were(marks: Rows, time: int) -> Rows:
    marks = marks[marks["queued"] <= time]
    marks["reached"][marks["reached"] > time] = UNKNOWN
    return marks


def with_native_error(ending: Ending, rank: Rank) -> Ending:
    """Gives an abort its message. A device's fault is the cause of whatever end follows it."""
    aborts = rank.notes_of(NativeError)
    if aborts and ending.signal == SIGABRT:
        # The thread that aborted runs no Python, so the stack is the main thread's.
        return dataclasses.replace(ending, message=aborts[0].message)
    for note in rank.notes_of(DeviceError)[:1]:
        fault = with_cause(Ending(Fate.EXCEPTION, note.time, ending.stack, message=note.message))
        went_on = rank.process.step > note.step
        is_mute = ending.fate in (Fate.SIGNAL, Fate.VANISHED)
        if is_mute and isinstance(fault.detail, Symptom) and not went_on:
            return fault
    return ending
