"""Adds to a crash from a CUDA error the kernels that may really have caused it."""

import re
from collections.abc import Iterable, Iterator

import numpy as np

from rankscope.core.model.finding import Finding, Kind
from rankscope.core.model.frames import user_frame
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
    blamed = [run.ranks[one] for one in (*finding.culprits, *finding.suspects) if one in run.ranks]
    rank = next((one for one in blamed if _DELAYED_ERROR.search(one.ending.message)), None)
    if rank:
        yield "The line that raised may be innocent: CUDA reports a kernel's error at a later call."
        yield from _last_launches(run, rank)
        yield "To stop at the guilty line, run again with CUDA_LAUNCH_BLOCKING=1."


def _last_launches(run: Run, rank: Rank) -> Iterator[str]:
    events = rank.device_events
    events = events[(events["launch"] != UNKNOWN) & (events["kind"] < DeviceKind.SYNC)]
    # The host runs ahead, so the kernel may be of the step before. Older ones would mislead.
    events = events[events["step"] >= rank.process.step - 1]
    if not len(events):
        how = "--detail always" if rank.process.is_recorded else "`rankscope run --detail always`"
        yield f"No launches of that step were recorded; {how} records those of every step."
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
