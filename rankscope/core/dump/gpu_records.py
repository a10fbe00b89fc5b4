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
from rankscope.core.model.kernel_windows import KERNEL_WINDOWS, WindowEnd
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
_NEVER = np.iinfo(np.int64).max


def provide_gpu_tables(translator: Translator, rank: Rank) -> None:
    for status in translator.dump.records("gpu_status", **_STATUS_COLUMNS)[:1]:
        translator.run.gaps += [Gap(text, rank.number) for text in _losses(status)]
        translator.run.gaps += _cut_windows(rank)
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
        trusted = (linked != UNKNOWN) & ~doubtful
        kernels, linked = events[trusted], linked[trusted]
        rows["start"][linked], rows["end"][linked] = _NEVER, 0
        np.minimum.at(rows["start"], linked, kernels["start"])
        np.maximum.at(rows["end"], linked, kernels["end"])
        rows["state"][linked[rows["state"][linked] == State.ISSUED]] = State.DONE
        # A later kernel of one that is still open may be the one that is being withheld.
        rows["end"][linked[rows["state"][linked] != State.DONE]] = UNKNOWN
        return rows

    def _calls(self) -> Rows:
        rows, seen, _ = self._read(OPERATORS, "calls")
        if len(rows):
            rows["start"], rows["end"] = self._clock.to_rank(rows["start"], rows["end"], seen)
        rows = rows[rows["start"] >= self._began]
        rows["end"][rows["end"] < rows["start"]] = UNKNOWN
        rows["kind"], rows["step"] = SpanKind.RUNTIME, self._steps_at(rows["start"])
        return rows

    def _events(self, operators: Rows) -> device_time.Normalized:
        rows, seen, ids = self._read(DEVICE_EVENTS, "events")
        launches = operators["correlation"][operators["kind"] == SpanKind.RUNTIME]
        # A sync without a call is the query of an event, as by a watchdog, and waits for nothing.
        needs_launch = self._came_while_closing(ids) | (rows["kind"] == DeviceKind.SYNC)
        is_kept = np.isin(rows["correlation"], launches) | ~needs_launch
        rows, seen = rows[is_kept], seen[is_kept]
        strings = self._translator.run.strings
        rows["name"] = remap(rows["name"], lambda name: strings.intern(_readable(strings[name])))
        rows["kind"][rows["kind"] > DeviceKind.SYNC] = DeviceKind.ANNOTATION
        clock = self._clock if len(rows) else None
        return device_time.normalize(rows, operators, began=self._began, clock=clock, seen=seen)

    def _came_while_closing(self, ids: Rows) -> Rows:
        """Kernels stay traced until a window's own have ended, but launches do not."""
        windows = self._rank.table(KERNEL_WINDOWS)
        windows = windows[windows["closed"] != UNKNOWN]
        last_ids = np.where(windows["ended"] == UNKNOWN, _NEVER, windows["events_at_end"])
        numbers = ids.astype(np.int64)
        latest_closed = np.searchsorted(windows["events_at_close"], numbers)
        return np.asarray(numbers <= np.append(0, last_ids)[latest_closed])

    def _read(self, table: Table, ring: str) -> tuple[Rows, Rows, Rows]:
        """The rows, the time by which each was delivered, and their ids in the ring."""
        records = self._translator.dump.records(f"gpu_{ring}", **_EVENT_COLUMNS)
        if not len(self._anchors):  # then no record has a time
            records = records[:0]
        read_at = self._translator.clock.times(self._anchors["after"])
        following = np.searchsorted(self._anchors[ring], records[ID])
        seen = np.append(read_at + _CLOCK_ERROR_NS, _NEVER)[following]
        return self._translator.rows(table, f"gpu_{ring}", records), seen, records[ID]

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
        step_at: Rows = numbers[np.searchsorted(steps["end"], times)]
        return np.where(times < steps["start"][0], UNKNOWN, step_at) if len(steps) else step_at

    def _link(self, events: Rows, operators: Rows, collectives: Rows) -> Rows:
        """An NCCL kernel carries out the collective that its thread had last issued."""
        strings = self._translator.run.strings
        is_nccl = remap(events["name"], lambda name: runs_a_collective(strings[name]))
        kernels = np.flatnonzero(is_nccl & (events["launch"] != UNKNOWN) & (events["graph"] == 0))
        launches = operators[events["launch"][kernels]]
        linked = np.full(len(events), UNKNOWN, np.int32)
        for thread in np.unique(launches["thread"]).tolist():
            issued = np.flatnonzero(collectives["thread"] == thread)
            mine = launches["thread"] == thread
            latest = np.searchsorted(
                collectives["issued"][issued], launches["start"][mine], "right"
            )
            linked[kernels[mine]] = np.append(UNKNOWN, issued)[latest]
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


def _cut_windows(rank: Rank) -> list[Gap]:
    windows = rank.table(KERNEL_WINDOWS)
    steps = windows["step"][windows["cause"] == WindowEnd.OVER_BUDGET]
    if not len(steps):
        return []
    text = f"step {steps[0]} was too long to trace all of its GPU kernels"
    if len(steps) > 1:
        text += f", and so were {counted(len(steps) - 1, 'other step')}"
    advice = "If that is no single step, call recording.step() after each."
    return [Gap(text, rank.number, advice)]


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
