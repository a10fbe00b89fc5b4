"""How much of the time a rank's GPU works, and on what."""

from dataclasses import dataclass

import numpy as np

from rankscope.core.model.columns import lengths
from rankscope.core.model.tables import UNKNOWN, DeviceKind
from rankscope_profiler.summary.activity import Activity
from rankscope_profiler.summary.streams import Stream, stream_figures


@dataclass(frozen=True)
class Gpu:
    kernels: int
    kernel_ns: int
    kernels_with_launch: int
    kernels_in_graphs: int
    span_ns: int
    unrecorded_ns: int
    """The part of the span that lies between sampled steps."""
    busy_ns: int
    comm_ns: int
    compute_ns: int
    overlap_ns: int
    exposed_comm_ns: int
    streams: list[Stream]

    @property
    def recorded_ns(self) -> int:
        return self.span_ns - self.unrecorded_ns


def gpu_figures(activity: Activity) -> Gpu | None:
    work = activity.work
    if not len(work):
        return None
    is_kernel = work["kind"] == DeviceKind.KERNEL
    overlap = (activity.comm & activity.compute).total
    return Gpu(
        kernels=int(is_kernel.sum()),
        kernel_ns=int(lengths(work)[is_kernel].sum()),
        kernels_with_launch=int(np.count_nonzero(is_kernel & (work["launch"] != UNKNOWN))),
        kernels_in_graphs=int(np.count_nonzero(is_kernel & (work["graph"] != 0))),
        span_ns=int(work["end"].max() - work["start"].min()),
        unrecorded_ns=(activity.busy.gaps & (activity.unrecorded | activity.backlog)).total,
        busy_ns=activity.busy.total,
        comm_ns=activity.comm.total,
        compute_ns=activity.compute.total,
        overlap_ns=overlap,
        exposed_comm_ns=activity.comm.total - overlap,
        streams=stream_figures(activity),
    )
