"""What one rank's host and GPU were doing, in the forms that several figures share."""

import re
from functools import cached_property

import numpy as np

from rankscope.core.collectives import CollectiveFlag
from rankscope.core.run import Rank, Run
from rankscope.core.tables import UNKNOWN, DeviceKind, Rows, SpanKind
from rankscope.profiler.summary.columns import latest_before, lengths, named, of_kind
from rankscope.profiler.summary.intervals import NEVER, Intervals
from rankscope.profiler.summary.step_index import StepIndex, index_steps

_COMMUNICATION = re.compile(r"(void )?(\(anonymous namespace\)::|_ZN?\d+)?([nr]ccl|msccl)")
_BLOCKING_CALL = re.compile(
    r"(cuda|cu|hip)((Stream|Device|Event|Ctx|Thread)Synchronize|Memcpy(DtoH|WithStream)?|Free)(_|$)"
)
_LONGEST_SILENCE_NS = 5_000_000_000


class Activity:
    """Each part is computed on first use. It holds copies of events, so do not keep many."""

    def __init__(self, run: Run, rank: Rank) -> None:
        self.run, self.rank = run, rank

    @cached_property
    def steps(self) -> StepIndex:
        return index_steps(self.run, self.rank)

    @cached_property
    def main_thread(self) -> int:
        """The thread that trains. A DataLoader on any other only prefetches, in the background."""
        spans, operators = self.rank.spans, self.rank.operators
        for threads in (
            spans["thread"][spans["kind"] == SpanKind.OPTIMIZER],
            operators["thread"][operators["kind"] == SpanKind.MODULE],
        ):
            if len(threads):
                return _commonest(threads)
        pid = self.rank.process.pid
        if pid is not None and ((operators["thread"] == pid).any() or not len(operators)):
            return pid
        threads = operators["thread"] if len(operators) else spans["thread"]
        return int(threads[0]) if len(threads) else UNKNOWN

    def spans(self, kind: SpanKind) -> Rows:
        """Those that ended and held the training up."""
        rows = self.rank.spans.compress(self.rank.spans["kind"] == kind)
        stops_all = kind in (SpanKind.GARBAGE_COLLECTION, SpanKind.COMPILE)
        return rows.compress(
            (lengths(rows) > 0) & (stops_all | (rows["thread"] == self.main_thread))
        )

    @cached_property
    def data_loading(self) -> Intervals:
        return Intervals.of(self.spans(SpanKind.DATA_LOADER))

    @cached_property
    def work(self) -> Rows:
        """The kernels, copies and memsets whose times can be trusted."""
        events = self.rank.device_events
        sound = (events["kind"] < DeviceKind.SYNC) & (events["flags"] == 0)
        return events if sound.all() else events.compress(sound)

    def of_launch(self, column: str) -> Rows:
        """That field of the call that launched each piece of work, or UNKNOWN."""
        launch = self.work["launch"]
        found = np.full(len(launch), UNKNOWN, np.int64)
        found[launch != UNKNOWN] = self.rank.operators[column][launch[launch != UNKNOWN]]
        return found

    @cached_property
    def launched(self) -> Rows:
        """When the host asked for each piece of work; its start, if that call is not known."""
        return np.where(self.work["launch"] == UNKNOWN, self.work["start"], self.of_launch("start"))

    @cached_property
    def is_comm(self) -> Rows:
        return named(self.run, self.work["name"], _COMMUNICATION.match)

    @cached_property
    def is_compute(self) -> Rows:
        found: Rows = (self.work["kind"] == DeviceKind.KERNEL) & ~self.is_comm
        return found

    @cached_property
    def busy(self) -> Intervals:
        return Intervals.of(self.work)

    @cached_property
    def comm(self) -> Intervals:
        return Intervals.of(self.work, self.is_comm)

    @cached_property
    def compute(self) -> Intervals:
        return Intervals.of(self.work, self.is_compute)

    @cached_property
    def unrecorded(self) -> Intervals:
        """When operators and kernels were not being recorded, so that nothing seems to happen."""
        rows = self.steps.rows
        if len(rows):
            jumps = np.flatnonzero(np.diff(rows["step"]) != 1)
            between = Intervals.union(rows["end"][jumps], rows["start"][jumps + 1])
            return Intervals.of(rows, ~self.steps.detailed) | between
        if not len(self.work):
            return NEVER
        silences = (Intervals.of(self.rank.operators) | self.busy).gaps
        return silences.where(silences.lengths > _LONGEST_SILENCE_NS)

    @cached_property
    def syncs(self) -> Rows:
        """The rows of OPERATORS in which the host waited for the GPU."""
        operators, work = self.rank.operators, self.work
        blocks = named(self.run, operators["name"], _BLOCKING_CALL.match)
        blocks &= operators["kind"] == SpanKind.RUNTIME
        # A copy to pageable memory is only asynchronous in name.
        copies = work.compress((work["kind"] == DeviceKind.COPY) & (work["launch"] != UNKNOWN))
        is_awaited = named(self.run, copies["name"], lambda name: "DtoH" in name)
        is_awaited &= copies["end"] <= operators["end"][copies["launch"]]
        blocks[copies["launch"][is_awaited]] = True
        return np.flatnonzero(blocks & (operators["end"] != UNKNOWN))

    @cached_property
    def on_host(self) -> Rows:
        """Which collectives the CPU carried out and finished."""
        rows = self.rank.collectives
        found: Rows = (rows["flags"] & CollectiveFlag.ON_DEVICE.value == 0) & (lengths(rows) > 0)
        return found

    def idle_since(self, times: Rows) -> Rows:
        """For moments within collectives on the CPU, when the host last did anything else."""
        operators, spans, rows = self.rank.operators, self.rank.spans, self.rank.collectives
        threads = [self.main_thread, *set(rows["thread"][rows["issued"] > 0].tolist())]
        # A trace shows gloo's collectives on its workers, whose copies are not the job's work.
        threads = threads if (rows["issued"] < rows["start"]).any() else threads[:1]
        computes = named(self.run, operators["name"], lambda name: name.startswith("aten::"))
        busy = Intervals.of(operators, computes & np.isin(operators["thread"], threads))
        busy |= self.data_loading
        marks = spans["start"][of_kind(spans, SpanKind.OPTIMIZER, SpanKind.COMPILE)]
        marks = np.sort(np.concatenate([busy.ends, marks, rows["issued"], self.steps.rows["end"]]))
        return np.where(busy.contains(times), times, latest_before(marks, times - 1))


def _commonest(values: Rows) -> int:
    distinct, counts = np.unique(values, return_counts=True)
    return int(distinct[counts.argmax()])
