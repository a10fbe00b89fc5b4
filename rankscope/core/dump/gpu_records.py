"""Turns the raw records of native/cupti into the tables that an imported trace would give."""

import functools

import numpy as np

from rankscope._native import symbols
from rankscope.core.dump.dump_file import ID
from rankscope.core.dump.enclosing import innermost_around
from rankscope.core.dump.translator import Translator
from rankscope.core.model.collectives import CollectiveFlag, State
from rankscope.core.model.columns import remap
from rankscope.core.model.kernel_names import runs_a_collective
from rankscope.core.model.run import Gap, Rank
from rankscope.core.model.tables import (
    COLLECTIVES,
    DEVICE_EVENTS,
    OPERATORS,
    UNKNOWN,
    DeviceKind,
    Rows,
    SpanKind,
    Table,
)
from rankscope.core.text import counted
from rankscope.core.timing import device_time

_EVENT_COLUMNS = {"start": "i8", "end": "i8"}
_ANCHOR_COLUMNS = {"device": "i8", "before": "tick", "after": "tick", "events": "u8", "calls": "u8"}
_STATUS_COLUMNS = {
    "began": "tick",
    "dropped_records": "u8",
    "discarded_buffers": "u8",
    "unreturned_buffers": "u8",
    "silent_steps": "u8",
    "error": "u4",
    "timing_lost": "u4",
}
_CLOCK_ERROR_NS = 1_000_000


def provide_gpu_tables(translator: Translator, rank: Rank) -> None:
    for status in translator.dump.records("gpu_status", **_STATUS_COLUMNS)[:1]:
        translator.run.gaps += [Gap(text, rank.number) for text in _losses(status)]
        began = translator.clock.time(int(status["began"])) - _CLOCK_ERROR_NS
        records = _GpuRecords(translator, rank, began)
        rank.provide(OPERATORS.name, records.operators)
        rank.provide(DEVICE_EVENTS.name, records.device_events)
        if rank.has(COLLECTIVES):
            rank.provide(COLLECTIVES.name, records.collectives)


class _GpuRecords:
    def __init__(self, translator: Translator, rank: Rank, began: int) -> None:
        self._translator, self._rank, self._began = translator, rank, began
        self._plain_collectives = rank._loaders.get(COLLECTIVES.name, lambda table: table.rows())

    def operators(self, _: Table) -> Rows:
        """The GPU calls join the operators, and take the line and module of the one they are in."""
        operators, calls = self._translator.table(OPERATORS), self._calls()
        around = innermost_around(operators, calls)
        for column in ("stack", "module"):
            calls[column][around != UNKNOWN] = operators[column][around[around != UNKNOWN]]
        rows = np.concatenate([operators, calls])
        return rows[np.argsort(rows["start"], kind="stable")]

    def device_events(self, _: Table) -> Rows:
        operators = self._rank.table(OPERATORS, keep=False)
        normalized = self._events(operators)
        self._translator.run.gaps += normalized.gaps(self._rank.number)
        events = normalized.events
        orphans = (events["launch"] == UNKNOWN) & (events["start"] != UNKNOWN)
        events["step"][orphans] = self._steps_at(events["start"][orphans])
        _place_syncs(events)
        events["collective"] = self._link(events, operators, self._plain_collectives(COLLECTIVES))
        return events

    def collectives(self, table: Table) -> Rows:
        """Those whose kernels were traced get the times at which they really ran."""
        rows, calls = self._plain_collectives(table), self._calls()
        events = self._events(calls).events
        linked = self._link(events, calls, rows)
        doubtful = np.isin(linked, linked[events["flags"] != 0])
        kernels, linked = (one[(linked != UNKNOWN) & ~doubtful] for one in (events, linked))
        rows["start"][linked], rows["end"][linked] = np.iinfo(np.int64).max, 0
        np.minimum.at(rows["start"], linked, kernels["start"])
        np.maximum.at(rows["end"], linked, kernels["end"])
        rows["state"][linked[rows["state"][linked] == State.ISSUED]] = State.DONE
        # A later kernel of one that is still open may be the one that is being withheld.
        rows["end"][linked[rows["state"][linked] != State.DONE]] = UNKNOWN
        return rows

    def _calls(self) -> Rows:
        rows, seen = self._read(OPERATORS, "calls")
        if len(rows):
            rows["start"], rows["end"] = self._clock.to_rank(rows["start"], rows["end"], seen)
        rows = rows[rows["start"] >= self._began]
        rows["end"][rows["end"] < rows["start"]] = UNKNOWN
        rows["kind"], rows["step"] = SpanKind.RUNTIME, self._steps_at(rows["start"])
        return rows

    def _events(self, operators: Rows) -> device_time.Normalized:
        rows, seen = self._read(DEVICE_EVENTS, "events")
        strings = self._translator.run.strings
        rows["name"] = remap(rows["name"], lambda one: strings.intern(_readable(strings[one])))
        rows["kind"][rows["kind"] > DeviceKind.SYNC] = DeviceKind.ANNOTATION
        clock = self._clock if len(rows) else None
        return device_time.normalize(rows, operators, began=self._began, clock=clock, seen=seen)

    def _read(self, table: Table, ring: str) -> tuple[Rows, Rows]:
        """With the time by which each had been delivered. None has a time without an anchor."""
        records = self._translator.dump.records(f"gpu_{ring}", **_EVENT_COLUMNS)
        records = records if len(self._anchors) else records[:0]
        read_at = self._translator.clock.times(self._anchors["after"])
        following = np.searchsorted(self._anchors[ring], records[ID])
        seen = np.append(read_at + _CLOCK_ERROR_NS, np.iinfo(np.int64).max)[following]
        return self._translator.rows(table, f"gpu_{ring}", records), seen

    @functools.cached_property
    def _anchors(self) -> Rows:
        return self._translator.dump.records("gpu_anchors", **_ANCHOR_COLUMNS)

    @functools.cached_property
    def _clock(self) -> device_time.DeviceClock:
        before, after = (
            self._translator.clock.times(self._anchors[k]) for k in ("before", "after")
        )
        return device_time.DeviceClock(self._anchors["device"], before, after)

    def _steps_at(self, times: Rows) -> Rows:
        steps = self._rank.steps
        numbers = np.append(steps["step"], np.int64(self._rank.process.step).astype(np.int32))
        found: Rows = numbers[np.searchsorted(steps["end"], times)]
        return np.where(times < steps["start"][0], UNKNOWN, found) if len(steps) else found

    def _link(self, events: Rows, operators: Rows, collectives: Rows) -> Rows:
        """An NCCL kernel carries out the collective that its thread had last issued."""
        strings = self._translator.run.strings
        is_nccl = remap(events["name"], lambda one: runs_a_collective(strings[one]))
        kernels = np.flatnonzero(is_nccl & (events["launch"] != UNKNOWN) & (events["graph"] == 0))
        launches = operators[events["launch"][kernels]]
        linked = np.full(len(events), UNKNOWN, np.int32)
        for thread in np.unique(launches["thread"]).tolist():
            own = np.flatnonzero(collectives["thread"] == thread)
            mine = launches["thread"] == thread
            latest = np.searchsorted(collectives["issued"][own], launches["start"][mine], "right")
            linked[kernels[mine]] = np.append(UNKNOWN, own)[latest]
        # Code that calls NCCL directly would otherwise extend a collective of an earlier step.
        chosen = collectives[linked[linked != UNKNOWN]]
        fits = (chosen["flags"] == CollectiveFlag.ON_DEVICE) & (
            chosen["step"] == events["step"][linked != UNKNOWN]
        )
        linked[np.flatnonzero(linked != UNKNOWN)[~fits]] = UNKNOWN
        return linked


@functools.lru_cache(maxsize=4096)
def _readable(name: str) -> str:
    return symbols.demangle(name)


def _place_syncs(events: Rows) -> None:
    """CUPTI names no device for them, so they get that of their stream, or else the busiest."""
    is_sync = events["kind"] == DeviceKind.SYNC
    work = events[~is_sync]
    if len(work):
        streams, first = np.unique(work["stream"], return_index=True)
        devices = dict(zip(streams.tolist(), work["device"][first].tolist(), strict=True))
        busiest = int(np.bincount(work["device"].astype(np.uint8)).argmax())
        events["device"][is_sync] = remap(
            events["stream"][is_sync], lambda stream: devices.get(stream, busiest)
        )


def _losses(status: np.void) -> list[str]:
    def count(column: str, noun: str) -> str:
        return counted(int(status[column]), noun)

    texts = {
        "dropped_records": f"CUPTI dropped {count('dropped_records', 'GPU record')}",
        "discarded_buffers": f"{count('discarded_buffers', 'buffer')} of GPU records had to be "
        "discarded, because CUPTI held on to all the others",
        "unreturned_buffers": f"CUPTI never returned {count('unreturned_buffers', 'buffer')} of "
        "GPU records; another profiler may have taken it over",
        "silent_steps": "CUPTI reported nothing for some detailed steps; unless they left the GPU "
        "idle, another profiler has taken it over",
        "error": f"GPU tracing stopped after CUPTI's error {status['error']}",
        "timing_lost": "GPU tracing stopped, because CUPTI no longer timed the kernels",
    }
    return [text for column, text in texts.items() if status[column]]
