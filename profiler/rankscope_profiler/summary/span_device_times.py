"""The device's time for each of the user's spans: from its kernels, or else from device marks."""

import numpy as np

from rankscope.core.model import tables
from rankscope.core.model.columns import grouped, lengths
from rankscope.core.model.device_marks import MarkKind
from rankscope.core.model.tables import UNKNOWN, Rows, SpanKind
from rankscope_profiler.summary.activity import Activity

_SPAN_LABEL = 1  # as in native/operators/span_marks.cpp


def device_times(activity: Activity, spans: Rows) -> Rows:
    """UNKNOWN where it was not measured. `spans` are sorted by thread, then by start."""
    if len(activity.work) and len(spans):
        return _from_kernels(activity, spans)
    return _from_marks(activity.rank.table(tables.DEVICE_MARKS, keep=False), spans)


def _from_kernels(activity: Activity, spans: Rows) -> Rows:
    """The autograd engine launches for the training thread, which waits for it meanwhile."""
    times = np.full(len(spans), UNKNOWN, np.int64)
    threads, operators = activity.of_launch("thread"), activity.operators
    engine = np.unique(operators["thread"][operators["kind"] == SpanKind.BACKWARD]).tolist()
    for indexes in grouped(spans["thread"]):
        thread = int(spans["thread"][indexes[0]])
        launchers = [thread, *engine] if thread == activity.main_thread else [thread]
        chosen = np.flatnonzero(np.isin(threads, launchers))
        chosen = chosen[np.argsort(activity.launched[chosen], kind="stable")]
        reached = np.append(0, np.cumsum(lengths(activity.work)[chosen]))
        first = np.searchsorted(activity.launched[chosen], spans["start"][indexes])
        stop = np.searchsorted(activity.launched[chosen], spans["end"][indexes])
        times[indexes] = reached[stop] - reached[first]
    # A span around the optimizer's step ends a moment after its step has.
    unseen = activity.unrecorded.within(spans["start"], spans["end"])
    return np.where(10 * unseen > lengths(spans), UNKNOWN, times)


def _from_marks(marks: Rows, spans: Rows) -> Rows:
    """From the device reaching the start of a span to its reaching the end, idle time included."""
    times = np.full(len(spans), UNKNOWN, np.int64)
    marks = marks[(marks["label"] >> np.uint64(56) == _SPAN_LABEL) & (marks["reached"] > 0)]
    begins, ends = (marks[marks["kind"] == kind] for kind in (MarkKind.BEGIN, MarkKind.END))
    _, begun, ended = np.intersect1d(begins["label"], ends["label"], return_indices=True)
    begins, elapsed = begins[begun], ends["reached"][ended] - begins["reached"][begun]
    threads = (begins["label"] >> np.uint64(32)).astype(np.int64) & 0xFFFFFF
    for indexes in grouped(spans["thread"]):
        chosen = threads == spans["thread"][indexes[0]]
        queued = begins["queued"][chosen]
        latest = indexes[np.searchsorted(spans["start"][indexes], queued, side="right") - 1]
        is_inside = (spans["start"][latest] <= queued) & (queued <= spans["end"][latest])
        times[latest[is_inside]] = np.maximum(elapsed[chosen][is_inside], 0)
    return times
