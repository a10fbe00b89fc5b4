"""Notes which cores the training thread may use, and how long a CPU limit has stopped it."""

import os
import time
from typing import NamedTuple

from rankscope.core.capture.source import Source
from rankscope.core.capture.step_signal import Pause
from rankscope.core.cgroups import CGROUP_ROOT, Cgroup, cgroups_of, read_kernel_file
from rankscope_flight_recorder.stragglers.cpu_limits import CpuAllowance

_SHORTEST_INTERVAL_S = 1.0
_LOOKS_PER_AGE = 8  # so a long job that is always throttled does not crowd out other notes


class Quota(NamedTuple):
    cores: float
    throttled_ns: int


class CpuAllowances(Source):
    name = "cpu"
    description = "the cores and the CPU limit of the training thread"

    def start(self) -> None:
        self._began = time.monotonic()
        self._next_look = self._began
        self._noted: CpuAllowance | None = None
        self._first_quota = cpu_quota()
        self.subscribe(self.session.step_finished, self._look_if_due)
        self.subscribe(self.session.collectives_counted, self._look_if_due)

    def finish(self) -> None:
        if self._noted:
            self._look()

    def _look_if_due(self, _: int) -> Pause:
        now = time.monotonic()
        if now >= self._next_look:
            self._next_look = now + max(_SHORTEST_INTERVAL_S, (now - self._began) / _LOOKS_PER_AGE)
            self._look()
        return Pause(seconds=self._next_look - now)

    def _look(self) -> None:
        quota = cpu_quota()
        before = self._first_quota.throttled_ns if self._first_quota else 0
        allowance = CpuAllowance(
            cores=sorted(os.sched_getaffinity(0)),
            niceness=os.getpriority(os.PRIO_PROCESS, 0),
            quota=quota.cores if quota else None,
            throttled_ns=max(quota.throttled_ns - before, 0) if quota else 0,
        )
        if allowance != self._noted:
            self._noted = allowance
            self.session.record(allowance)


def cpu_quota(proc: str = "/proc", root: str = CGROUP_ROOT) -> Quota | None:
    """The tightest limit on this process's control group and those above it."""
    return min(filter(None, map(_quota_of, cgroups_of("self", "cpu", proc, root))), default=None)


def _quota_of(cgroup: Cgroup) -> Quota | None:
    def words(name: str) -> list[bytes]:
        return read_kernel_file(f"{cgroup.folder}/cpu.{name}").split()

    limit = words("max") if cgroup.is_v2 else words("cfs_quota_us") + words("cfs_period_us")
    if len(limit) != 2 or not all(word.isdigit() and int(word) for word in limit):
        return None
    statistics = words("stat")
    counters = dict(zip(statistics[::2], statistics[1::2], strict=False))
    counter, unit_ns = (b"throttled_usec", 1000) if cgroup.is_v2 else (b"throttled_time", 1)
    return Quota(round(int(limit[0]) / int(limit[1]), 2), int(counters.get(counter, 0)) * unit_ns)
