"""Chrome's JSON trace format."""

import json
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np

from rankscope.core.model.tables import Rows
from rankscope_profiler.export.model import OPEN, FlowRole, Look, Track, valid_text

_BLOCK = 1 << 14
# These bind a flow to the event itself. Separate flow events bind to whatever is open at a time.
_FLOW_KEYS = {
    FlowRole.SOURCE.value: '"flow_out":true',
    FlowRole.SINK.value: '"flow_in":true',
    FlowRole.STEP.value: '"flow_in":true,"flow_out":true',
}


class ChromeWriter:
    """Times are written from integers, with three decimals: a float would lose nanoseconds."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._pid = self._tid = 0
        self._has_events = False
        # The first key keeps an export from being read back as a trace of torch's.
        file.write(b'{"exportedBy":"rankscope","displayTimeUnit":"ns","traceEvents":[')

    def begin_process(self, pid: int, name: str, label: str) -> None:
        self._pid = pid
        self._describe("process_name", name=name)
        self._describe("process_sort_index", sort_index=pid)
        if label:
            self._describe("process_labels", labels=valid_text(label))

    def add_track(self, track: Track) -> None:
        self._tid += 1
        self._describe("thread_name", self._tid, name=valid_text(track.name))
        self._describe("thread_sort_index", self._tid, sort_index=self._tid)
        used = np.unique(track.slices["look"]).tolist()
        heads = {look: self._head(track.looks[look]) for look in used}
        for first in range(0, len(track.slices), _BLOCK):
            self._write(_events(track.slices[first : first + _BLOCK], heads))
        if len(tied := track.slices[track.slices["ties"] > 0]):
            self._write(list(self._tied_flows(tied)))

    def add_counter(self, name: str, series: str, times: Rows, values: Rows) -> None:
        head = _json({"ph": "C", "name": name, "pid": self._pid})[:-1]
        for first in range(0, len(times), _BLOCK):
            block = slice(first, first + _BLOCK)
            points = zip(_microseconds(times[block]), values[block].tolist(), strict=True)
            self._write(
                [f'{head},"ts":{time},"args":{{"{series}":{size}}}}}' for time, size in points]
            )

    def finish(self) -> None:
        self._file.write(b"\n]}\n")

    def _tied_flows(self, slices: Rows) -> Iterator[str]:
        """Perfetto reads the longer of two events first, and would miss a flow that is bound."""
        common = f'"name":"launch","cat":"flow","pid":{self._pid},"tid":{self._tid}'
        rows = slices[["flow", "branch", "ties", "role"]].tolist()
        for time, (flow, branch, ties, role) in zip(
            _microseconds(slices["start"]), rows, strict=True
        ):
            is_source = role == FlowRole.SOURCE
            phase = '"ph":"s"' if is_source else '"ph":"f","bp":"e"'
            for one in range(ties) if is_source else (branch,):
                yield f'{{{common},{phase},"ts":{time},"id":{flow + one}}}'

    def _head(self, look: Look) -> str:
        event: dict[str, Any] = {"name": valid_text(look.name), "cat": look.category}
        event |= {"pid": self._pid, "tid": self._tid}
        if look.details:
            event["args"] = {
                key: valid_text(value) if isinstance(value, str) else value
                for key, value in look.details
            }
        return _json(event)[:-1]

    def _describe(self, what: str, tid: int | None = None, **arguments: str | int) -> None:
        place = {"pid": self._pid} if tid is None else {"pid": self._pid, "tid": tid}
        self._write([_json({"ph": "M", "name": what, **place, "args": arguments})])

    def _write(self, events: list[str]) -> None:
        self._file.write(b",\n" if self._has_events else b"\n")
        self._file.write(",\n".join(events).encode())
        self._has_events = True


def _events(slices: Rows, heads: dict[int, str]) -> list[str]:
    is_open = slices["end"] == OPEN
    lengths = _microseconds(np.where(is_open, 0, slices["end"] - slices["start"]))
    tails = [f'"ph":"X","dur":{length}' for length in lengths]
    for at in np.flatnonzero(is_open).tolist():
        tails[at] = '"ph":"B"'
    is_tied_sink = (slices["role"] == FlowRole.SINK) & (slices["ties"] > 0)
    linked = np.flatnonzero((slices["role"] != FlowRole.NONE) & ~is_tied_sink)
    for at, (flow, role) in zip(
        linked.tolist(), slices[linked][["flow", "role"]].tolist(), strict=True
    ):
        tails[at] += f',"bind_id":"{flow:#x}",{_FLOW_KEYS[role]}'
    columns = zip(slices["look"].tolist(), _microseconds(slices["start"]), tails, strict=True)
    return [f'{heads[look]},"ts":{time},{tail}}}' for look, time, tail in columns]


_DECIMALS = [f".{number:03d}" for number in range(1000)]


def _microseconds(nanoseconds: Rows) -> list[str]:
    whole, part = np.divmod(nanoseconds, 1000)
    return [f"{a}{_DECIMALS[b]}" for a, b in zip(whole.tolist(), part.tolist(), strict=True)]


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
