"""Why each stream was idle, and how far the host ran ahead of it."""

from dataclasses import dataclass

import numpy as np

from rankscope.core.model.columns import grouped, latest_before, median, percentile
from rankscope.core.model.tables import UNKNOWN, Rows
from rankscope.core.timing.intervals import Intervals
from rankscope_profiler.summary.activity import LAUNCH_LATENCY_NS, Activity


@dataclass(frozen=True)
class Idle:
    """The time between a stream's first and last work in which it ran nothing, by cause."""

    data_ns: int
    """Nothing was launched yet, and the host waited for a DataLoader."""
    host_ns: int
    """Nothing was launched yet, for any other reason."""
    other_stream_ns: int
    launch_ns: int
    """The latency of starting queued work."""
    unknown_ns: int


@dataclass(frozen=True)
class Stream:
    device: int
    stream: int
    events: int
    busy_ns: int
    idle: Idle
    launch_delay_median_ns: int | None
    launch_delay_p95_ns: int | None
    queue_depth_median: int | None
    queue_depth_max: int | None


def stream_figures(activity: Activity) -> list[Stream]:
    """The busiest first."""
    work, queued = activity.work, activity.queued
    ends = np.sort(work["end"], kind="stable")
    streams = [
        _stream(activity, indexes, queued[indexes], ends)
        for indexes in grouped(work["device"], work["stream"])
    ]
    return sorted(streams, key=lambda stream: -stream.busy_ns)


def _stream(activity: Activity, indexes: Rows, queued: Rows, all_ends: Rows) -> Stream:
    rows = activity.work.take(indexes)
    # A graph is one launch, however many kernels it holds.
    leads = np.ones(len(rows), bool)
    leads[1:] = (rows["correlation"][1:] != rows["correlation"][:-1]) | (rows["graph"][1:] == 0)
    known = leads & (queued != UNKNOWN)
    delays = (rows["start"] - queued)[known]
    depths = _queue_depths(queued[leads], rows["start"][leads])
    return Stream(
        device=int(rows["device"][0]),
        stream=int(rows["stream"][0]),
        events=len(rows),
        busy_ns=Intervals.of(rows).total,
        idle=_idle(activity, rows, queued, all_ends),
        launch_delay_median_ns=median(delays) if len(delays) else None,
        launch_delay_p95_ns=percentile(delays, 95) if len(delays) else None,
        queue_depth_median=median(depths) if len(depths) else None,
        queue_depth_max=int(depths.max()) if len(depths) else None,
    )


def _queue_depths(queued: Rows, starts: Rows) -> Rows:
    """At each launch, how many earlier ones had not started."""
    # A stream runs in order, so work with no launch in the input was queued before what follows.
    known = np.flatnonzero(queued != UNKNOWN)
    depths: Rows = np.maximum(known - np.searchsorted(starts, queued[known], side="right"), 0)
    return depths


def _idle(activity: Activity, rows: Rows, queued: Rows, all_ends: Rows) -> Idle:
    opens, closes, queued = np.maximum.accumulate(rows["end"])[:-1], rows["start"][1:], queued[1:]
    real = (closes > opens) & (activity.unrecorded.within(opens, closes) == 0)
    opens, closes, queued = opens[real], closes[real], queued[real]
    ready = np.maximum(opens, queued)
    data = int(activity.data_loading.within(opens, ready).sum())
    rest = closes - ready
    is_latency = rest <= LAUNCH_LATENCY_NS
    released = latest_before(all_ends, closes)
    is_held = ~is_latency & (released > ready) & (closes - released <= LAUNCH_LATENCY_NS)
    return Idle(
        data_ns=data,
        host_ns=int((ready - opens).sum()) - data,
        other_stream_ns=int(rest[is_held].sum()),
        launch_ns=int(rest[is_latency].sum()),
        unknown_ns=int(rest[~is_latency & ~is_held].sum()),
    )
