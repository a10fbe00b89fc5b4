"""Turns the errors of torch, gloo and NCCL into typed causes, for every reader."""

import dataclasses
import re

from rankscope.core.model.causes import (
    Cause,
    Detail,
    ParameterCounts,
    Symptom,
    WorkerDeath,
    WorkerError,
)
from rankscope.core.model.frames import Frame
from rankscope.core.model.process import Ending, Fate
from rankscope.core.model.signals import REQUESTS_TO_STOP, SIGINT, SIGKILL

_STOP_ERRORS = ("SignalException", "SIGTERMException")
_STORE_ERRORS = ("DistStoreError", "DistNetworkError")
# A reset connection is only a symptom if it is torch's: a data loader's is the rank's own trouble.
_COMMUNICATION = re.compile(
    r"gloo|[nrx]ccl|c10d|TCPStore|ProcessGroup|Watchdog|monitoredBarrier|collective|store->|"
    r"Dist(Store|Network|Backend)Error|store based barrier|keys: ",
    re.IGNORECASE,
)
_TIMEOUT = re.compile(
    r"\btimed? ?out\b|\btiming out\b|failed to pass|got stuck|clients joined|"
    r"successfully reached monitoredBarrier",
    re.IGNORECASE,
)
_LOST_PEER = re.compile(
    r"by peer|connection (was |likely )*(reset|closed|refused)|broken pipe|failed to recv|"
    r"remote (process|worker)|RemoteError|network error|was aborted|pair closure|"
    r"socket (unexpectedly )?closed|connection abort|no route to host|network is unreachable|"
    r"connect to \S+ failed",
    re.IGNORECASE,
)
# gloo begins with the place in its source. A log that is cut or wrapped may hold no more.
_OF_THE_TRANSPORT = re.compile(
    r"^\w+: \[(?!enforce)\S*gloo/transport/tcp/(?:pair|unbound_buffer)\."
)
_CUT_IN_ITS_PLACE = re.compile(r"RuntimeError: \[[\w./:-]*$")
# A collective that timed out leaves garbage or zeros, which torch then takes for a size.
_AFTER_A_TIMEOUT = re.compile(r"more than 1EB|has inconsistent 0 params")
_DEVICE_FAULT = re.compile(r"(CUDA|HIP|XPU) error", re.IGNORECASE)
_SYMPTOMS = {
    "op.preamble.length <= op.nbytes": Symptom.SIZES_DIFFER,
    "Detected mismatch between collectives on ranks": Symptom.CALLS_DIFFER,
    "of the same param in process 0": Symptom.PARAMETER_SHAPE_DIFFERS,
    "Expected to have finished reduction": Symptom.REDUCTION_UNFINISHED,
    "Invalid access of peer GPU memory": Symptom.PEER_DEVICE_FAULT,
}
_PARAMETER_COUNTS = re.compile(
    r"Rank (\d{1,7}) has (\d{1,9}) params, while rank (\d{1,7}) has inconsistent ([1-9]\d{0,8}) "
)
_WORKER_DEATH = re.compile(r"DataLoader worker \(pid[^\n]{0,80}(is killed by|exited unexpectedly)")
_WORKER_FRAME = re.compile(r'^ *File "(.+)", line (\d{1,9}), in (.+)$', re.MULTILINE)


def with_cause(ending: Ending) -> Ending:
    """Every ending passes through here before a reader puts it into the run."""
    return dataclasses.replace(ending, cause=_cause_of(ending), detail=_detail_of(ending))


def _cause_of(ending: Ending) -> Cause:
    has_failed = ending.fate in (Fate.EXCEPTION, Fate.SIGNAL, Fate.VANISHED)
    if not has_failed and not (ending.fate is Fate.EXITED and ending.exit_code):
        return Cause.NONE
    signal = ending.signal
    if ending.fate is Fate.EXITED:
        signal = (ending.exit_code or 0) - 128  # the shells' convention, which handlers follow
    if ending.stopped_by_us:
        return Cause.STOPPED
    if ending.error_type.endswith("KeyboardInterrupt") or signal == SIGINT:
        return Cause.INTERRUPTED
    if cause := _cause_in_message(ending):
        return cause
    if signal in REQUESTS_TO_STOP or ending.error_type.endswith(_STOP_ERRORS):
        return Cause.STOPPED
    if ending.fate is Fate.VANISHED or ending.signal == SIGKILL:
        return Cause.KILLED
    return Cause.OWN


def _cause_in_message(ending: Ending) -> Cause | None:
    text = f"{ending.error_type}: {ending.message}"
    if _AFTER_A_TIMEOUT.search(text):
        return Cause.TIMEOUT
    first_line = text.partition("\n")[0]
    if _DEVICE_FAULT.search(first_line) or "out of memory" in first_line.lower():
        return None
    if _CUT_IN_ITS_PLACE.match(first_line):
        return Cause.LOST_PEER
    raised_in_torch = bool(ending.stack) and "torch/distributed/" in ending.stack[0].file
    if not raised_in_torch and not _COMMUNICATION.search(text):
        return None
    # The later lines of a broken connection's message may advise raising a timeout.
    timeout, lost = _TIMEOUT.search(text), _LOST_PEER.search(text)
    if timeout and (not lost or timeout.start() < lost.start()):
        return Cause.TIMEOUT
    if _OF_THE_TRANSPORT.search(first_line):
        return Cause.LOST_PEER
    is_store = ending.error_type.endswith(_STORE_ERRORS)
    if lost or (is_store and "address already in use" not in text.lower()):
        return Cause.LOST_PEER
    return None


def _detail_of(ending: Ending) -> Detail | None:
    first_line, _, traceback = ending.message.strip().partition("\n")
    if "in DataLoader worker" in first_line and (frames := _WORKER_FRAME.findall(traceback)):
        stack = tuple(Frame(file, int(line), name) for file, line, name in reversed(frames))
        return WorkerError(traceback.rpartition("\n")[2].partition(": ")[2], stack)
    if _WORKER_DEATH.search(first_line):
        return WorkerDeath(was_killed="signal: Killed" in first_line)
    if counts := _PARAMETER_COUNTS.search(ending.message):
        return ParameterCounts(*map(int, counts.groups()))
    for text, symptom in _SYMPTOMS.items():
        if text in ending.message:
            return symptom
    return Symptom.DEVICE_FAULT if _DEVICE_FAULT.search(first_line) else None
