"""What each piece of a rank's device work, and each wait of its host, was held up by."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from rankscope.core.model.columns import grouped
from rankscope.core.model.tables import UNKNOWN, Rows, SpanKind
from rankscope_profiler.summary.activity import LAUNCH_LATENCY_NS, Activity


class Causes(NamedTuple):
    """For each piece of work, when it could have started, and the work that ended then."""

    ready: Rows
    work: Rows
    """UNKNOWN if it was the host that launched it then."""


class HostWaits(NamedTuple):
    """In the order in which they ended. Each was for either work or a collective on the CPU."""

    start: Rows
    end: Rows
    work: Rows
    collective: Rows


class Dependencies:
    """Profilers seldom record which event a stream waited for, so it is told from the timing."""

    def __init__(self, activity: Activity) -> None:
        self.activity = activity
        self._by_end = np.argsort(activity.work["end"], kind="stable")

    @cached_property
    def causes(self) -> Causes:
        activity, work = self.activity, self.activity.work
        start, ends = work["start"], np.append(work["end"], UNKNOWN)
        previous = np.full(len(work), UNKNOWN)
        for own in grouped(work["device"], work["stream"]):
            previous[own[1:]] = own[:-1]
        cause = np.where(ends[previous] >= activity.queued, previous, UNKNOWN)
        ready = np.maximum(ends[previous], activity.queued)
        other = self._last_to_end(start)
        is_held = (start - ready > LAUNCH_LATENCY_NS) & (ends[other] > ready)
        is_held &= (other < np.arange(len(work))) & (activity.launched[other] <= activity.launched)
        ready = np.where(is_held, ends[other], np.where(ready == UNKNOWN, start, ready))
        return Causes(np.minimum(ready, start), np.where(is_held, other, cause))

    @cached_property
    def host_waits(self) -> HostWaits:
        activity, operators = self.activity, self.activity.operators
        syncs = operators.take(activity.syncs)
        threads = np.unique(operators["thread"][operators["kind"] == SpanKind.BACKWARD])
        awaited = self._last_to_end(syncs["end"])
        blocked = np.append(activity.work["end"], UNKNOWN)[awaited] > syncs["start"]
        blocked &= np.isin(syncs["thread"], [activity.main_thread, *threads])
        syncs, awaited = syncs[blocked], awaited[blocked]
        collectives, idle = activity.blocking_collectives
        columns = (
            np.append(syncs["start"], idle),
            np.append(syncs["end"], activity.rank.collectives["end"][collectives]),
            np.append(awaited, np.full(len(collectives), UNKNOWN)),
            np.append(np.full(len(syncs), UNKNOWN), collectives),
        )
        order = np.argsort(columns[1], kind="stable")
        return HostWaits(*(column[order] for column in columns))

    def _last_to_end(self, times: Rows) -> Rows:
        ends = self.activity.work["end"][self._by_end]
        found: Rows = np.append(UNKNOWN, self._by_end)[np.searchsorted(ends, times, side="right")]
        return found
