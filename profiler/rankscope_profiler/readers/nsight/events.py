"""The events of all the processes in an export."""

import functools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from rankscope.core.model import tables
from rankscope.core.model.columns import remap
from rankscope.core.model.run import Run
from rankscope.core.model.tables import UNKNOWN, DeviceKind, Rows, SpanKind
from rankscope_profiler.readers.nsight.database import Database
from rankscope_profiler.readers.timeline.names import kind_of

ID_BITS = 24
"""A global id is the host, the process and the thread, the last two of this many bits each."""
GRAPH_NAME = "CUDA graph"
LATEST = 1 << 61

_ALL_STREAMS = 0xFFFFFFFF
_NO_END = -LATEST
_RANGES = (59, 60, 70, 71)  # push/pop and start/end, from NVTX and from text files
_API_VERSION = re.compile(r"_v\d{4,}$")
_TORCH_SUFFIX = re.compile(r", (?:seq = (\d{1,18})|op_id = |sizes = )", re.ASCII)
_OPERATOR = re.compile(r"[a-z_]\w*::[\w:.]+(: \S+)?$|record_param_comms$")
_COPIES = {1: "HtoD", 2: "DtoH", 8: "DtoD", 9: "HtoH", 10: "PtoP", 11: "HtoD", 12: "DtoH"}
_SYNCS = {1: "Event Sync", 2: "Stream Wait Event", 3: "Stream Sync", 4: "Context Sync"}


class Events(NamedTuple):
    rows: Rows
    processes: Rows
    """The global id of each row's process."""


class EventReader:
    def __init__(self, database: Database, run: Run, origin: int) -> None:
        self._database, self._run, self._origin = database, run, origin
        self.strings: dict[int, str] = dict(database.select("StringIds", {"id": 0, "value": ""}))

    def device_events(self) -> Events:
        return _together(
            self._on_device("KERNEL", DeviceKind.KERNEL, "demangledName", self._string),
            self._on_device("CONCURRENT_KERNEL", DeviceKind.KERNEL, "name", self._string),
            self._on_device("MEMCPY", DeviceKind.COPY, "copyKind", _copy_name),
            self._on_device("MEMSET", DeviceKind.MEMSET, "memKind", lambda _: "Memset"),
            self._on_device("SYNCHRONIZATION", DeviceKind.SYNC, "syncType", _sync_name),
            self._on_device("GRAPH_TRACE", DeviceKind.ANNOTATION, "kind", lambda _: GRAPH_NAME),
        )

    def host_events(self) -> Events:
        """In order of start, outer first."""
        rows, processes = _together(self._ranges(), self._calls("RUNTIME"), self._calls("DRIVER"))
        order = np.lexsort(
            (np.where(rows["end"] == UNKNOWN, -4 * LATEST, -rows["end"]), rows["start"])
        )
        return Events(rows.take(order), processes[order])

    def _on_device(
        self, table: str, kind: DeviceKind, name_column: str, name_of: Callable[[int], str]
    ) -> Events:
        columns = ("start", "end", "deviceId", "streamId", "globalPid", "bytes", "graphNodeId")
        defaults = dict.fromkeys((*columns, "graphId", name_column), 0)
        defaults |= {"correlationId": UNKNOWN, "shortName": 0}
        raw = self._database.numbers(f"CUPTI_ACTIVITY_KIND_{table}", defaults)
        rows = tables.DEVICE_EVENTS.rows(len(raw))
        # Times count from the start of the session, so something can really begin at 0.
        rows["start"] = np.where(raw["start"] | raw["end"], self._since_epoch(raw["start"]), 0)
        rows["end"] = np.where(raw["end"], self._since_epoch(raw["end"]), 0)
        rows["correlation"], rows["bytes"] = raw["correlationId"], raw["bytes"]
        rows["stream"] = np.where(raw["streamId"] == _ALL_STREAMS, UNKNOWN, raw["streamId"])
        rows["device"], rows["kind"] = raw["deviceId"], kind
        rows["graph"] = np.where(raw["graphId"], raw["graphId"], raw["graphNodeId"] != 0)
        names = np.where(raw[name_column], raw[name_column], raw["shortName"])
        rows["name"] = self._interned(names, name_of)
        return Events(rows, raw["globalPid"] >> ID_BITS)

    def _calls(self, table: str) -> Events:
        defaults = {"start": 0, "end": _NO_END, "globalTid": 0, "correlationId": -1, "nameId": -1}
        raw = self._database.numbers(f"CUPTI_ACTIVITY_KIND_{table}", defaults)
        names = self._interned(raw["nameId"], lambda one: _API_VERSION.sub("", self._string(one)))
        return self._on_host(raw, names, SpanKind.RUNTIME)

    def _ranges(self) -> Events:
        columns = ("start", "end", "globalTid", "correlationId", "name", "kind")
        raw = np.fromiter(self._each_range(), [(column, "i8") for column in columns])
        return self._on_host(raw, raw["name"], raw["kind"])

    def _each_range(self) -> Iterator[tuple[int, ...]]:
        @functools.cache
        def classified(name: str, from_torch: bool, in_autograd: bool) -> tuple[int, int]:
            is_operator = in_autograd or (from_torch and _OPERATOR.match(name))
            kind = kind_of(name, SpanKind.OPERATOR if is_operator else SpanKind.USER)
            return self._run.strings.intern(name), kind

        defaults: dict[str, int | str] = {"start": 0, "end": _NO_END, "globalTid": 0}
        defaults |= {"eventType": _RANGES[0], "text": "", "textId": -1}
        for start, end, thread, kind, text, text_id in self._database.select(
            "NVTX_EVENTS", defaults
        ):
            if kind in _RANGES:
                text = text or self._string(text_id)
                # `emit_nvtx` makes each name unique: "aten::mul, seq = 45, op_id = 990".
                suffix = _TORCH_SUFFIX.search(text)
                name = text[: suffix.start()] if suffix else text
                number = int(suffix[1]) if suffix and suffix[1] else UNKNOWN
                yield start, end, thread, number, *classified(name, bool(suffix), number >= 0)

    def _on_host(self, raw: Rows, names: Rows, kinds: Rows | SpanKind) -> Events:
        rows = tables.OPERATORS.rows(len(raw))
        rows["start"] = self._since_epoch(raw["start"])
        rows["end"] = np.where(raw["end"] < raw["start"], UNKNOWN, self._since_epoch(raw["end"]))
        rows["thread"] = raw["globalTid"] % (1 << ID_BITS)
        rows["correlation"], rows["name"], rows["kind"] = raw["correlationId"], names, kinds
        return Events(rows, raw["globalTid"] >> ID_BITS)

    def _since_epoch(self, times: Rows) -> Rows:
        return np.asarray(np.clip(times, -LATEST, LATEST) + self._origin)

    def _string(self, number: int) -> str:
        return self.strings.get(number, "")

    def _interned(self, numbers: Rows, name_of: Callable[[int], str]) -> Rows:
        return remap(numbers, lambda number: self._run.strings.intern(name_of(number)))


def _copy_name(kind: int) -> str:
    return f"Memcpy {_COPIES.get(kind, '')}".rstrip()


def _sync_name(kind: int) -> str:
    return _SYNCS.get(kind, "Sync")


def _together(*parts: Events) -> Events:
    return Events(*(np.concatenate(column) for column in zip(*parts, strict=True)))
