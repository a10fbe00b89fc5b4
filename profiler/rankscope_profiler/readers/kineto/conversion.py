"""From the parser's rows to the tables of a timeline."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from rankscope.core.model import tables
from rankscope.core.model.columns import grouped
from rankscope.core.model.process import Process
from rankscope.core.model.run import Run
from rankscope.core.model.tables import HOST_DEVICE, UNKNOWN, Rows, SpanKind
from rankscope.core.text import counted
from rankscope_profiler.readers.kineto import parsing
from rankscope_profiler.readers.kineto.contexts import MODULE_PREFIX, resolve_contexts
from rankscope_profiler.readers.kineto.parsing import ParsedTrace
from rankscope_profiler.readers.timeline.names import kind_of
from rankscope_profiler.readers.timeline.timeline import HINTS, Timeline

_BLOCK = 1 << 17
_NO_KIND = 255
_NOT_THE_JOBS_WORK = ("Trace", "overhead")
_CPU = 0  # c10::DeviceType
_A_MINUTE = 60_000_000_000
_THREAD_NAME = re.compile(r"thread -?\d+ \((.*)\)\s*", re.DOTALL)
_NUMBER = re.compile(r"-?\d{1,18}", re.ASCII)


def to_timeline(trace: ParsedTrace, run: Run, base: int) -> Timeline:
    """Empties the parser as it goes, so that the events are never in memory twice."""
    timeline = Timeline(Process())
    converter = _Converter(trace, run, base, timeline)
    converter.add_host_rows()
    converter.add_device_rows()
    converter.add_memory_rows()
    timeline.hints = np.concatenate(converter.hints)
    host = trace.metadata.get("host_name")
    if isinstance(host, str) and host:
        timeline.process.host = host
        timeline.process.clock = f"wall clock of {host}" if base else None
    timeline.process.versions = {
        key.removesuffix("_version"): str(trace.metadata[key])
        for key in parsing.VERSION_KEYS
        if key in trace.metadata
    }
    return timeline


class _Converter:
    def __init__(self, trace: ParsedTrace, run: Run, base: int, timeline: Timeline) -> None:
        self._trace, self._run, self._base, self._timeline = trace, run, base, timeline
        self._names = _interned(run, (_shown_name(*label) for label in trace.labels))
        self._arguments = _interned(run, map(parsing.as_text, trace.parser.arguments()))
        self.hints = [HINTS.rows()]

    def add_host_rows(self) -> None:
        parser, timeline = self._trace.parser, self._timeline
        kinds = np.array([_host_kind(*label) for label in self._trace.labels], np.uint8)
        counts = np.array(parser.host_rows_of_label())
        self._note_unread(counts * (kinds == _NO_KIND))
        is_span, is_known = kinds < SpanKind.OPERATOR, kinds != _NO_KIND
        # Untouched pages cost nothing, so these fill up as the parser empties.
        timeline.spans = np.zeros(counts[is_span].sum(), tables.SPANS.dtype)
        timeline.operators = np.zeros(counts[is_known & ~is_span].sum(), tables.OPERATORS.dtype)
        unfilled = [timeline.spans, timeline.operators]
        stacks, modules = resolve_contexts(self._trace, self._run)
        pairs = [parsing.split_pair(pair) for pair in parser.threads()]
        threads = _thread_ids(pairs)
        rows_of_thread = np.zeros(len(pairs), np.int64)
        for block in _drained(parser.take_host_rows, parsing.HOST_ROW):
            self._widen_lifetime(block["start"], block["end"][block["end"] != parsing.STILL_OPEN])
            for index, wanted in enumerate((is_span, is_known & ~is_span)):
                raw = block.compress(wanted[block["label"]])
                unfilled[index], rows = np.split(unfilled[index], [len(unfilled[index]) - len(raw)])
                rows["start"] = raw["start"] + self._base
                is_open = raw["end"] == parsing.STILL_OPEN
                rows["end"] = np.where(is_open, UNKNOWN, raw["end"] + self._base)
                rows["thread"], rows["step"] = threads[raw["thread"]], UNKNOWN
                rows["correlation"] = np.where(raw["arguments"], UNKNOWN, raw["number"])
                rows["name"], rows["kind"] = self._names[raw["label"]], kinds[raw["label"]]
                rows["stack"], rows["module"] = stacks[raw["context"]], modules[raw["context"]]
                self._add_hints(raw, rows, ("start", "end", "thread", "name", "stack"))
                rows_of_thread += np.bincount(raw["thread"], minlength=len(pairs))
        self._name_threads(pairs, threads, rows_of_thread)

    def add_device_rows(self) -> None:
        kinds = [parsing.DEVICE_KINDS.get(category, 0) for category, _ in self._trace.labels]
        raw = _all_rows(self._trace.parser.take_device_rows, parsing.DEVICE_ROW)
        rows = self._timeline.device_events = tables.DEVICE_EVENTS.rows(len(raw))
        for column in ("correlation", "bytes", "stream", "device", "graph"):
            rows[column] = raw[column]
        rows["name"], rows["kind"] = self._names[raw["label"]], np.take(kinds, raw["label"])
        # 0 is a real time only in a trace that counts from its own start.
        from_zero = self._timeline.process.started - self._base < _A_MINUTE
        has_start = (raw["start"] != 0) | (from_zero & (raw["end"] != 0))
        start = raw["start"] + self._base
        rows["start"] = np.where(has_start, np.where(start == 0, 1, start), 0)
        has_end = has_start & (raw["end"] != 0)
        rows["end"] = np.where(has_end, raw["end"] + self._base + (start == 0), 0)
        described = (raw["arguments"] != 0) & (rows["kind"] == tables.DeviceKind.KERNEL)
        self._add_hints(raw[described], rows[described], ("start", "end", "correlation"))
        self._widen_lifetime(raw["start"][:0], raw["end"][has_end])

    def add_memory_rows(self) -> None:
        raw = _all_rows(self._trace.parser.take_memory_rows, parsing.MEMORY_ROW)
        raw = raw.take(np.argsort(raw["time"], kind="stable"))
        rows = self._timeline.memory = tables.MEMORY.rows(len(raw))
        on_host = raw["device_type"] == _CPU
        rows["time"], rows["allocated"] = raw["time"] + self._base, raw["allocated"]
        rows["reserved"] = np.where(on_host, UNKNOWN, raw["reserved"])
        rows["device"] = np.where(on_host, HOST_DEVICE, np.maximum(raw["device"], 0))
        # Early traces give only changes, so count from the lowest point.
        untotalled = np.flatnonzero(raw["allocated"] == UNKNOWN)
        for same_device in grouped(rows["device"][untotalled]):
            own = untotalled[same_device]
            totals = np.cumsum(raw["change"][own])
            rows["allocated"][own] = totals - totals.min(initial=0)

    def _add_hints(self, raw: Rows, rows: Rows, columns: tuple[str, ...]) -> None:
        described = np.flatnonzero(raw["arguments"])
        hints = HINTS.rows(len(described))
        for column in columns:
            hints[column] = rows[column][described]
        hints["number"] = raw["number"][described]
        hints["arguments"] = self._arguments[raw["arguments"][described]]
        self.hints.append(hints)

    def _widen_lifetime(self, starts: Rows, ends: Rows) -> None:
        """Blocks come last first."""
        process = self._timeline.process
        if len(starts := starts[starts != 0] if self._base else starts):
            process.started = int(starts[0]) + self._base
        if len(ends):
            process.last_seen = max(process.last_seen, int(ends.max()) + self._base)

    def _name_threads(self, pairs: list[tuple[str, str]], ids: Rows, counts: Rows) -> None:
        given = self._trace.parser.thread_names()
        for index in np.flatnonzero(counts).tolist():
            tid = pairs[index][1]
            name = parsing.as_text(given.get(index, b"")) or ("" if _NUMBER.fullmatch(tid) else tid)
            if name:
                match = _THREAD_NAME.fullmatch(name)
                self._timeline.thread_names[int(ids[index])] = match[1] if match else name
        pid = pairs[int(counts.argmax())][0]
        self._timeline.process.pid = int(pid) if _NUMBER.fullmatch(pid) else None

    def _note_unread(self, counts: Rows) -> None:
        unread: Counter[str] = Counter()
        for label in np.flatnonzero(counts).tolist():
            unread[self._trace.labels[label][0]] += int(counts[label])
        for category in _NOT_THE_JOBS_WORK:
            del unread[category]
        if unread:
            which = ", ".join(category[:40] for category, _ in unread.most_common(3))
            events = counted(sum(unread.values()), "event")
            self._trace.caveats.append(f"has {events} of a kind that is not read ({which})")


def _host_kind(category: str, name: str) -> int:
    kind = parsing.HOST_KINDS.get(category)
    if kind is SpanKind.PYTHON and name.startswith(MODULE_PREFIX):
        return SpanKind.MODULE
    return _NO_KIND if kind is None else kind_of(name, kind)


def _shown_name(category: str, name: str) -> str:
    if category == "python_function":
        return name.removeprefix(MODULE_PREFIX)
    return "" if category == "stack" else name


def _interned(run: Run, texts: Iterator[str]) -> Rows:
    return np.fromiter(map(run.strings.intern, texts), np.int32)


def _thread_ids(pairs: list[tuple[str, str]]) -> Rows:
    """A thread that has a name in place of a number gets a number that no real thread has."""
    tids = [tid for _, tid in pairs]
    ids = [int(tid) if _NUMBER.fullmatch(tid) else (1 << 30) + at for at, tid in enumerate(tids)]
    return np.array(ids, np.int64)


def _drained(take: Callable[[int], bytes], dtype: np.dtype[Any]) -> Iterator[Rows]:
    while block := take(_BLOCK):
        yield np.frombuffer(block, dtype)


def _all_rows(take: Callable[[int], bytes], dtype: np.dtype[Any]) -> Rows:
    return np.frombuffer(take(1 << 40), dtype)
