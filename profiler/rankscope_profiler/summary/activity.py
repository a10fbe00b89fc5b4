"""What one rank's host and GPU were doing, in the forms that several figures share."""

import re
from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from typing import Any, TypeVar

import numpy as np

from rankscope.core.model import tables
from rankscope.core.model.collectives import CollectiveFlag
from rankscope.core.model.columns import latest_before, lengths, named, of_kind
from rankscope.core.model.device_marks import DEVICE_TIME_ERROR_NS
from rankscope.core.model.kernel_names import is_communication
from rankscope.core.model.run import Rank, Run
from rankscope.core.model.tables import UNKNOWN, DeviceKind, Rows, SpanKind, Table
from rankscope.core.timing.intervals import NEVER, Intervals, between
from rankscope_profiler.summary.phases import Phases, host_phases
from rankscope_profiler.summary.step_index import StepIndex, index_steps

T = TypeVar("T")

LAUNCH_LATENCY_NS = 30_000
"""Work that nothing holds back starts within this of its launch, or of the work before it."""

_BLOCKING_CALL = re.compile(
    r"(cuda|cu|hip)((Stream|Device|Event|Ctx|Thread)Synchronize|Memcpy(DtoH|WithStream)?|Free)(_|$)"
)
_LONGEST_SILENCE_NS = 5_000_000_000


class Activity:
    """Each part is computed on first use. It holds copies of events, so do not keep many."""

    def __init__(self, run: Run, rank: Rank, steps: Sequence[int] | None = None) -> None:
        """With `steps`, the figures are of those steps alone."""
        self.run, self.rank = run, rank
        self._asked_for = steps
        self._table = cache(partial(rank.table, keep=False))
        self._computed: dict[object, Any] = {}

    def once(self, compute: Callable[["Activity"], T]) -> T:
        """`compute(activity)`, kept for later callers."""
        if compute not in self._computed:
            self._computed[compute] = compute(self)
        result: T = self._computed[compute]
        return result

    @cached_property
    def steps(self) -> StepIndex:
        # Not a bound method, whose cycle would keep the tables until the next collection.
        details = partial(_first_detail, self._table), partial(_launch_times, self._table)
        return index_steps(self.run, self.rank, self.all_spans, self._asked_for, *details)

    @cached_property
    def steps_with_spans(self) -> Rows:
        """The steps of the statistics whose spans the ring still holds."""
        chosen: Rows = self.steps.steady & self.steps.reached_by(self.all_spans["start"])
        return chosen

    @property
    def operators(self) -> Rows:
        return self._table(tables.OPERATORS)

    @property
    def all_spans(self) -> Rows:
        return self._table(tables.SPANS)

    @cached_property
    def main_thread(self) -> int:
        """The thread that trains. A DataLoader on any other only prefetches, in the background."""
        spans = self.all_spans
        if len(threads := spans["thread"][spans["kind"] == SpanKind.OPTIMIZER]):
            return _commonest(threads)
        operators = self.operators
        if len(threads := operators["thread"][operators["kind"] == SpanKind.MODULE]):
            return _commonest(threads)
        pid = self.rank.process.pid
        if pid is not None and ((operators["thread"] == pid).any() or not len(operators)):
            return pid
        threads = operators["thread"] if len(operators) else spans["thread"]
        return int(threads[0]) if len(threads) else UNKNOWN

    def spans(self, kind: SpanKind) -> Rows:
        """Those that ended and held the training up."""
        rows = self.all_spans.compress(self.all_spans["kind"] == kind)
        stops_all = kind in (SpanKind.GARBAGE_COLLECTION, SpanKind.COMPILE)
        return rows.compress(
            (lengths(rows) > 0) & (stops_all | (rows["thread"] == self.main_thread))
        )

    @cached_property
    def data_loading(self) -> Intervals:
        return Intervals.of(self.spans(SpanKind.DATA_LOADER))

    @cached_property
    def phases(self) -> Phases:
        return host_phases(self)

    @cached_property
    def pauses(self) -> Intervals:
        """When Python collected garbage or torch compiled."""
        kinds = (SpanKind.GARBAGE_COLLECTION, SpanKind.COMPILE)
        return Intervals.of(self.all_spans, of_kind(self.all_spans, *kinds))

    @cached_property
    def work(self) -> Rows:
        """The kernels, copies and memsets whose times can be trusted."""
        events = self._table(tables.DEVICE_EVENTS)
        sound = (events["kind"] < DeviceKind.SYNC) & (events["flags"] == 0)
        if self._asked_for is not None:
            sound &= self.steps.keeps(_launch_times(self._table))
        return events if sound.all() else events.compress(sound)

    def of_launch(self, column: str) -> Rows:
        """That field of the call that launched each piece of work, or UNKNOWN."""
        launch = self.work["launch"]
        values = np.full(len(launch), UNKNOWN, np.int64)
        values[launch != UNKNOWN] = self.operators[column][launch[launch != UNKNOWN]]
        return values

    @cached_property
    def launched(self) -> Rows:
        """When the host asked for each piece of work; its start, if that call is not known."""
        return np.where(self.work["launch"] == UNKNOWN, self.work["start"], self.of_launch("start"))

    @cached_property
    def queued(self) -> Rows:
        """When each piece of work was in its queue, or UNKNOWN. A launch can return late."""
        times: Rows = np.minimum(self.of_launch("end"), self.work["start"])
        return times

    def in_queue(self, chosen: Rows | slice = slice(None)) -> Intervals:
        """When some of that work was launched and had not started."""
        return Intervals.union(self.queued[chosen], self.work["start"][chosen])

    @cached_property
    def is_comm(self) -> Rows:
        return named(self.run, self.work["name"], is_communication)

    @cached_property
    def is_compute(self) -> Rows:
        chosen: Rows = (self.work["kind"] == DeviceKind.KERNEL) & ~self.is_comm
        return chosen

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
            skipped = Intervals.union(rows["end"][jumps], rows["start"][jumps + 1])
            earlier = between(0, int(rows["start"][0]) * (not self.steps.detailed.all()))
            is_shown = self.steps.detailed & self.steps.keeps(rows["start"])
            return Intervals.of(rows, ~is_shown) | skipped | earlier
        if not len(self.work):
            return NEVER
        silences = (Intervals.of(self.operators) | self.busy).gaps
        return silences.where(silences.lengths > _LONGEST_SILENCE_NS)

    @cached_property
    def backlog(self) -> Intervals:
        """When a sampled step had begun, and the GPU was still on the unrecorded step before it."""
        resumed = self.unrecorded.ends
        order = np.argsort(self.launched, kind="stable")
        following = np.searchsorted(self.launched[order], resumed)
        resumed, first = resumed[following < len(order)], order[following[following < len(order)]]
        start = self.work["start"][first]
        was_held = start - self.queued[first] > LAUNCH_LATENCY_NS
        return Intervals.union(resumed[was_held], start[was_held])

    @cached_property
    def _marks(self) -> Rows:
        marks = self._table(tables.DEVICE_MARKS)
        return marks.compress(marks["reached"] > 0)

    @cached_property
    def marked(self) -> Intervals:
        """The time for which the dump still holds the device's marks."""
        return ~between(0, int(self._marks["queued"].min())) if len(self._marks) else NEVER

    @cached_property
    def device_at_work(self) -> Intervals:
        """Going by its marks alone: from when one is queued until the device reaches it."""
        return Intervals.union(self._marks["queued"], self._marks["reached"] - DEVICE_TIME_ERROR_NS)

    def exposed_share(self, times: Intervals) -> float:
        """How much of these times the device may have been idle."""
        seen = times & self.marked
        return (seen - self.device_at_work).total / seen.total if seen.total else 1

    @cached_property
    def syncs(self) -> Rows:
        """The rows of OPERATORS in which the host waited for the GPU."""
        operators, work = self.operators, self.work
        blocks = named(self.run, operators["name"], _BLOCKING_CALL.match)
        blocks &= operators["kind"] == SpanKind.RUNTIME
        # A copy to pageable memory is only asynchronous in name.
        copies = work.compress((work["kind"] == DeviceKind.COPY) & (work["launch"] != UNKNOWN))
        is_awaited = named(self.run, copies["name"], lambda name: "DtoH" in name)
        is_awaited &= copies["end"] <= operators["end"][copies["launch"]]
        blocks[copies["launch"][is_awaited]] = True
        return np.flatnonzero(blocks & (operators["end"] != UNKNOWN))

    @cached_property
    def blocking_collectives(self) -> tuple[Rows, Rows]:
        """The collectives on the CPU at whose end the host stood idle, and since when it did."""
        rows = self.rank.collectives
        on_host = (rows["flags"] & CollectiveFlag.ON_DEVICE.value == 0) & (lengths(rows) > 0)
        indexes = np.flatnonzero(on_host)
        ends = rows["end"][indexes]
        idle = np.maximum(self.idle_since(ends), rows["start"][indexes]) if len(ends) else ends
        return indexes[idle < ends], idle[idle < ends]

    def idle_since(self, times: Rows) -> Rows:
        """For moments within collectives on the CPU, when the host last did anything else."""
        operators, spans, rows = self.operators, self.all_spans, self.rank.collectives
        threads = [self.main_thread, *set(rows["thread"][rows["issued"] > 0].tolist())]
        # A trace shows gloo's collectives on its workers, whose copies are not the job's work.
        threads = threads if (rows["issued"] < rows["start"]).any() else threads[:1]
        computes = named(self.run, operators["name"], lambda name: name.startswith("aten::"))
        busy = Intervals.of(operators, computes & np.isin(operators["thread"], threads))
        busy |= self.data_loading
        marks = spans["start"][of_kind(spans, SpanKind.OPTIMIZER, SpanKind.COMPILE)]
        marks = np.sort(np.concatenate([busy.ends, marks, rows["issued"], self.steps.rows["end"]]))
        return np.where(busy.contains(times), times, latest_before(marks, times - 1))


def _first_detail(table: Callable[[Table], Rows]) -> int:
    operators, events = table(tables.OPERATORS), table(tables.DEVICE_EVENTS)
    is_operator = operators["kind"] == SpanKind.OPERATOR
    firsts = [operators["start"][is_operator.argmax()]] if len(operators) else []
    firsts += [events["start"][(events["start"] > 0).argmax()]] if len(events) else []
    return int(max(firsts, default=UNKNOWN))


def _launch_times(table: Callable[[Table], Rows]) -> Rows:
    """Of each device event; its start, if its launch is not known."""
    events = table(tables.DEVICE_EVENTS)
    times: Rows = events["start"].copy()
    has_launch = events["launch"] != UNKNOWN
    if has_launch.any():
        times[has_launch] = table(tables.OPERATORS)["start"][events["launch"][has_launch]]
    return times


def _commonest(values: Rows) -> int:
    distinct, counts = np.unique(values, return_counts=True)
    return int(distinct[counts.argmax()])
