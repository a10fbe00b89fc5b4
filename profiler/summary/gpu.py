"""How much of the time a rank's GPU works, and on what."""

import re
from dataclasses import dataclass

import numpy as np

from rankscope.core.run import Rank, Run
from rankscope.core.tables import UNKNOWN, DeviceKind, Rows
from rankscope.profiler.summary.columns import lengths, named
from rankscope.profiler.summary.intervals import Intervals

_COMMUNICATION = re.compile(r"(void )?(\(anonymous namespace\)::)?([nr]ccl|msccl)")


@dataclass(frozen=True)
class Gpu:
    kernels: int
    kernel_ns: int
    kernels_with_launch: int
    span_ns: int
    busy_ns: int
    comm_ns: int
    compute_ns: int
    overlap_ns: int


def device_work(rank: Rank) -> Rows:
    """The kernels, copies and memsets whose times can be trusted."""
    events = rank.device_events
    return events.compress((events["kind"] < DeviceKind.SYNC) & (events["flags"] == 0))


def is_communication(run: Run, work: Rows) -> Rows:
    found: Rows = named(run, work["name"], _COMMUNICATION.match)
    return found


def gpu_figures(run: Run, rank: Rank) -> Gpu | None:
    work = device_work(rank)
    if not len(work):
        return None
    is_kernel, is_comm = work["kind"] == DeviceKind.KERNEL, is_communication(run, work)
    comm, compute = Intervals.of(work, is_comm), Intervals.of(work, is_kernel & ~is_comm)
    return Gpu(
        kernels=int(is_kernel.sum()),
        kernel_ns=int(lengths(work)[is_kernel].sum()),
        kernels_with_launch=int(np.count_nonzero(is_kernel & (work["launch"] != UNKNOWN))),
        span_ns=int(work["end"].max() - work["start"].min()),
        busy_ns=Intervals.of(work).total,
        comm_ns=comm.total,
        compute_ns=compute.total,
        overlap_ns=(comm & compute).total,
    )
