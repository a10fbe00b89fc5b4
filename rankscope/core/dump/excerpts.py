"""A dump cut down to what a live verdict needs, so that another host can read it. It is a dump."""

import os
from pathlib import Path

import numpy as np

from rankscope.core.dump import layout
from rankscope.core.dump.dump_file import ID, DumpFile
from rankscope.core.dump.layout import Section, SectionKind
from rankscope.core.dump.recorded_process import RecordedProcess
from rankscope.core.inputs.reading import InputFile

_WHOLE = (
    *("anchors", "facts", "notes", "observations", "threads"),
    *("groups", "calls", "overdue", "digests", "first_calls", "out_of_memory"),
)
_RECORDS_FOR_EACH_CALL = {
    "collectives": 1,
    "device_marks": 4,
    "spans": 4,
    "steps": 1,
    "phases": 1,
    "samples": 1,
    "worker_samples": 1,
}
_NAMES = ("stacks", "strings")  # read last, so that nothing refers to an entry that is not there


class Excerpt(RecordedProcess):
    def __init__(self, content: bytes, name: str, is_alive: bool | None) -> None:
        """`is_alive` is what its own host saw."""
        self._is_alive = is_alive
        self._memory = open(os.memfd_create("rankscope"), "wb")  # noqa: SIM115
        self._memory.write(content)
        self._memory.flush()
        super().__init__(InputFile(Path(f"/proc/self/fd/{self._memory.fileno()}"), name))

    def __del__(self) -> None:
        self._memory.close()

    def is_alive(self) -> bool | None:
        return self._is_alive


def excerpt_of(dump: DumpFile, calls: int | None) -> bytes:
    """With so many of the newest collectives, or with whole rings."""
    parts = []
    for name, section in dump.sections.items():
        table = name.partition("/")[0]
        if table in _WHOLE:
            parts.append(_newest(dump, section, None))
        elif table in _RECORDS_FOR_EACH_CALL:
            parts.append(_newest(dump, section, calls and calls * _RECORDS_FOR_EACH_CALL[table]))
    for section in filter(None, map(dump.sections.get, _NAMES)):
        content = dump.current_bytes(section.name)
        parts.append((section._replace(head=len(content) // section.slot_bytes), content))
    descriptions, contents, offset = [], [], layout.SECTION_BYTES * (1 + len(parts))
    for section, content in parts:
        contents.append(content or bytes(section.slot_bytes))
        descriptions.append(
            layout.describe(section._replace(offset=offset, size=len(contents[-1])))
        )
        offset += len(contents[-1])
    header = dump.header._replace(section_count=len(parts), file_bytes=offset)
    return b"".join([layout.pack_header(header), *descriptions, *contents])


def _newest(dump: DumpFile, section: Section, count: int | None) -> tuple[Section, bytes]:
    """A ring is valid with any capacity, as long as each record lies in the slot of its number."""
    capacity = min(section.head, section.capacity)
    if count and section.kind == SectionKind.WRAPPING:
        capacity = min(capacity, count)
    slots = np.zeros(capacity, f"V{section.slot_bytes}")
    records = dump.records(section.name)
    if section.kind == SectionKind.WRAPPING:
        records = records[np.searchsorted(records[ID], section.head - capacity, "right") :]
    if len(records):
        slots[(records[ID].astype(np.int64) - 1) % capacity] = records.view(slots.dtype)
    return section, slots.tobytes()
