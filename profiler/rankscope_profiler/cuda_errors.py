"""Adds to a crash from a CUDA error the kernels that may really have caused it."""

import re
from collections.abc import Iterable, Iterator

import numpy as np

from rankscope.core.model.finding import Finding, Kind
from rankscope.core.model.frames import user_frame
from rankscope.core.model.kernel_windows import KERNEL_WINDOWS, WindowEnd
from rankscope.core.model.process import Capability, Fate
from rankscope.core.model.run import Rank, Run
from rankscope.core.model.tables import UNKNOWN, DeviceKind, Rows, TimeFlag
from rankscope.core.text import columns, shortened

# Errors that a kernel causes while it runs, and that whichever call comes next reports.
_DELAYED_ERROR = re.compile(
    r"device-side assert|illegal memory access|illegal instruction|misaligned address"
    r"|unspecified launch failure|launch timed out|hardware stack error|invalid program counter"
    r"|CU(BLAS|DNN)_STATUS_EXECUTION_FAILED"
)
_LAUNCHES_SHOWN = 8
_LONGEST_NAME = 48


def explain(run: Run, finding: Finding) -> Iterable[str]:
    if finding.kind != Kind.CRASH:
        return
    blamed = (run.ranks.get(number) for number in (*finding.culprits, *finding.suspects))
    rank = next((rank for rank in blamed if rank and _has_delayed_error(rank)), None)
    if rank:
        yield "The line that raised may be innocent: CUDA reports a kernel's error at a later call."
        yield from _last_launches(run, rank)
        yield "To stop at the guilty line, run again with CUDA_LAUNCH_BLOCKING=1."


def _has_delayed_error(rank: Rank) -> bool:
    return bool(_DELAYED_ERROR.search(rank.ending.message))


def _last_launches(run: Run, rank: Rank) -> Iterator[str]:
    events = rank.device_events
    events = events[(events["launch"] != UNKNOWN) & (events["kind"] < DeviceKind.SYNC)]
    # The host runs ahead, so the kernel may be of the step before. Older ones would mislead.
    events = events[events["step"] >= rank.process.step - 1]
    if not _unfinished(events).any() and (doubt := _why_not_the_last(rank)):
        yield doubt
        return
    if not len(events):
        yield _not_traced(rank)
        return
    events = events[np.argsort(events["launch"], kind="stable")]
    first_unfinished = events[_unfinished(events)][:1]
    chosen = first_unfinished[0] if len(first_unfinished) else events[-1]
    events = events[(events["stream"] == chosen["stream"]) & (events["device"] == chosen["device"])]
    # Whatever was queued behind the first unfinished kernel never ran, and may be thousands.
    last = np.flatnonzero(_unfinished(events))[0] + 2 if len(first_unfinished) else len(events)
    shown = events[: last + 1][-_LAUNCHES_SHOWN:]
    yield f"The last launches of rank {rank.number} on stream {chosen['stream']}, oldest first:"
    yield from ("  " + line for line in columns(_describe(run, rank, event) for event in shown))


def _why_not_the_last(rank: Rank) -> str | None:
    """Kernels that all finished are innocent, unless the record goes on to the very end."""
    windows = rank.table(KERNEL_WINDOWS)
    if len(windows):
        last = windows[-1]
        closed_early = UNKNOWN < last["closed"] < rank.ending.time
        if closed_early and last["cause"] != WindowEnd.TERMINATED:
            return _not_traced(rank)
        is_delivered = last["ended"] != UNKNOWN
    else:
        is_delivered = rank.ending.fate not in (Fate.SIGNAL, Fate.VANISHED)
    if is_delivered or not len(rank.device_events):
        return None
    return "The last launches are unknown: the process ended before CUPTI had delivered them."


def _not_traced(rank: Rank) -> str:
    how = (
        "--detail always"
        if Capability.HEARTBEAT in rank.capabilities
        else "`rankscope run --detail always`"
    )
    return f"No launches of that step were recorded; {how} records those of every step."


def _unfinished(events: Rows) -> Rows:
    return np.asarray(events["flags"] & TimeFlag.UNTIMED != 0)


def _describe(run: Run, rank: Rank, event: np.void) -> tuple[str, str, str]:
    frame = user_frame(run.stacks[rank.operators["stack"][event["launch"]]])
    name = re.sub(r"^void |\(anonymous namespace\)::|at::native::", "", run.strings[event["name"]])
    return (
        shortened(name, _LONGEST_NAME),
        str(frame or ""),
        "not seen to finish" if event["flags"] & TimeFlag.UNTIMED else "",
    )
