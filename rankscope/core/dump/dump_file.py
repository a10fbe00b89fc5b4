"""The committed records of one dump, whose writer may be alive, killed or long gone.

It reads and never maps: a file that shrinks under a mapping would kill the reader.
"""

import contextlib
import functools
import io
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from rankscope.core.dump import layout
from rankscope.core.dump.layout import Section, SectionKind
from rankscope.core.dump.snapshots import SECTION_PLACE_AT
from rankscope.core.errors import InputError
from rankscope.core.inputs.inflating import DamagedContentError
from rankscope.core.inputs.reading import InputFile
from rankscope.core.model.tables import Rows

ID = "_id"
"""The column that holds a record's commit word, which is its id."""

_ReadInto = Callable[[list[memoryview]], int]
"""Fills the buffers in turn, and says how many bytes it got."""

_LAYOUTS_KEPT = 256
_COLUMN_TYPES = {
    "tick": "<u8",
    "string": "<u4",
    "stack": "<u4",
    "f4": "<f4",
    "f8": "<f8",
    **{f"{sign}{size}": f"<{sign}{size}" for sign in "iu" for size in (1, 2, 4, 8)},
}
_TEXT_SLOT = np.dtype(
    [(ID, "<u8"), ("length", "<u4"), ("part", "<u4"), ("bytes", "u1", layout.TEXT_CHUNK_BYTES)]
)


class DumpFile:
    """It shows no record that was written after it was opened, so its tables agree."""

    def __init__(self, file: InputFile) -> None:
        self.file = file
        self._path = os.fspath(file.path)
        start = self._read(0, layout.HEADER_BYTES)
        self.header = layout.parse_header(start, file.name)
        self.sections = layout.parse_sections(start, self.header)
        self.torn: dict[str, int] = {}
        """For each ring that has been read, the records that were begun and are not whole."""

    @property
    def is_cut_short(self) -> bool:
        if self._read(min(self.header.file_bytes, 1 << 40) - 1, 1):
            return False
        now = DumpFile(self.file)  # it may have been shrunk since
        return now.header.file_bytes == self.header.file_bytes or now.is_cut_short

    def columns(self, name: str) -> Mapping[str, str]:
        """Each column's type, up to the first that this release does not know."""
        return _known_columns(self.sections[name].columns, self.sections[name].slot_bytes)

    def records(self, name: str, **required: str) -> Rows:
        """Oldest first. No rows if the ring is absent or lacks a `required` column of that type."""
        columns = self.columns(name) if name in self.sections else None
        if columns is None or not required.items() <= columns.items():
            return np.zeros(0, _record_type(tuple(required.items())))
        section = self.sections[name]
        return self._committed(section, _record_type(tuple(columns.items()), section.slot_bytes))

    def texts(self, name: str, wanted: Iterable[int] | None = None) -> dict[int, bytes]:
        """The whole texts in a ring of text chunks, by id."""
        section = self.sections.get(name)
        if not section or not section.head or section.slot_bytes != layout.TEXT_SLOT_BYTES:
            return {}
        chunks = self._committed(section, _TEXT_SLOT)
        is_first = chunks["part"] == 0
        if wanted is not None:
            ids_wanted = np.array([*sorted(wanted), 0], np.uint64)  # no chunk has the id 0
            is_first &= ids_wanted[ids_wanted[:-1].searchsorted(chunks[ID])] == chunks[ID]
        ids, lengths, payload = chunks[ID].tolist(), chunks["length"].tolist(), chunks["bytes"]
        texts = {}
        for first in np.flatnonzero(is_first).tolist():
            more = max(lengths[first] - 1, 0) // layout.TEXT_CHUNK_BYTES
            if first + more < len(ids) and ids[first + more] == ids[first] + more:
                texts[ids[first]] = payload[first : first + more + 1].tobytes()[: lengths[first]]
        return texts

    def notes(self, name: str) -> list[dict[str, Any]]:
        notes = []
        for text in self.texts(name).values():
            try:
                note = json.loads(text)
            except (ValueError, RecursionError):
                self.torn[name] = self.torn.get(name, 0) + 1
                continue
            if isinstance(note, dict) and isinstance(note.get("kind"), str):
                notes.append(note)
        return notes

    def current_bytes(self, name: str) -> bytes:
        """A kept table as it is now: records that are updated in place may name later entries."""
        section = self.sections.get(name)
        if not section:
            return b""
        return self._read(0, section._replace(head=self._head(section)).used_bytes, section)

    def _committed(self, section: Section, record_type: np.dtype[Any]) -> Rows:
        slots, expected = self._slots_in_order(section)
        if section.kind == SectionKind.WRAPPING and len(slots):
            # A live writer may have overwritten the oldest slots while we were copying them.
            overwritten = max(self._head(section) - section.capacity, 0)
            first = expected.searchsorted(np.uint64(overwritten), side="right")
            slots, expected = slots[first:], expected[first:]
        valid = slots.view(record_type)[ID] == expected
        self.torn[section.name] = torn = len(valid) - int(np.count_nonzero(valid))
        records: Rows = (slots[valid] if torn else slots).view(record_type)
        return records

    def _slots_in_order(self, section: Section) -> tuple[Rows, Rows]:
        """Those that the file holds, oldest first, and the id that each should have."""
        capacity, slot_bytes = section.capacity, section.slot_bytes
        dropped = max(section.head - capacity, 0) if section.kind == SectionKind.WRAPPING else 0
        first = dropped % capacity
        with self._bytes_at(0, section.used_bytes, section) as (read_into, size):
            count = size // slot_bytes
            older = max(count - first, 0)
            data = np.empty(count * slot_bytes, np.uint8)
            newer_part, older_part = data[older * slot_bytes :], data[: older * slot_bytes]
            got = read_into([newer_part.data, older_part.data])
        newer_part[got:] = 0  # the file may have shrunk meanwhile
        older_part[max(got - len(newer_part), 0) :] = 0
        expected = np.arange(dropped + 1, dropped + 1 + count, dtype=np.uint64)
        if missing := capacity - first - older if first else 0:  # in a file that was cut
            expected[older:] += np.uint64(missing)
        return data.view(f"V{slot_bytes}"), expected

    def _head(self, section: Section) -> int:
        now = self._read(section.described_at + layout.SECTION_HEAD_AT, 8)
        return min(max(section.head, int.from_bytes(now, "little")), 1 << 62)

    def _read(self, offset: int, size: int, section: Section | None = None) -> bytes:
        with self._bytes_at(offset, size, section) as (read_into, available):
            data = memoryview(bytearray(available))
            return bytes(data[: read_into([data])])

    @contextlib.contextmanager
    def _bytes_at(
        self, offset: int, size: int, section: Section | None
    ) -> Iterator[tuple[_ReadInto, int]]:
        """How to read from the offset, and how many of those bytes there are.

        Each system call hands the GIL to another reading thread, so it makes few.
        """
        try:
            if not size or self.file.gzipped:
                data = self._inflated(offset, size, section) if size else b""
                stream = io.BytesIO(data)
                yield lambda buffers: sum(map(stream.readinto, buffers)), len(data)
                return
            descriptor = os.open(self._path, os.O_RDONLY)
            try:
                if section:
                    place = os.pread(descriptor, 8, section.described_at + SECTION_PLACE_AT)
                    offset += _present_offset(place, section)
                    size = min(size, max(0, os.fstat(descriptor).st_size - offset))
                yield lambda buffers: size and os.preadv(descriptor, buffers, max(offset, 0)), size
            finally:
                os.close(descriptor)
        except OSError as error:
            raise InputError(self.file.name, error.strerror or str(error)) from error

    def _inflated(self, offset: int, size: int, section: Section | None) -> bytes:
        try:
            with self.file.open() as stream:
                if section:
                    stream.seek(section.described_at + SECTION_PLACE_AT)
                    offset += _present_offset(stream.read(8), section)
                stream.seek(max(offset, 0))
                return stream.read(size)
        except DamagedContentError:
            return b""


def _present_offset(place: bytes, section: Section) -> int:
    """When its process ends, a dump is replaced by one whose sections lie closer together."""
    offset = int.from_bytes(place, "little")
    return offset if 0 < offset < section.offset else section.offset


@functools.lru_cache(_LAYOUTS_KEPT)
def _known_columns(described: str, slot_bytes: int) -> Mapping[str, str]:
    columns: dict[str, str] = {}
    room = slot_bytes - 8
    for column in described.split(","):
        title, _, kind = column.partition(":")
        room -= np.dtype(_COLUMN_TYPES.get(kind, "V9999")).itemsize
        if room < 0 or title in ("", ID, *columns):
            break
        columns[title] = kind
    return columns


@functools.lru_cache(_LAYOUTS_KEPT)
def _record_type(columns: tuple[tuple[str, str], ...], slot_bytes: int = 0) -> np.dtype[Any]:
    fields = {ID: "<u8"} | {name: _COLUMN_TYPES[kind] for name, kind in columns}
    itemsize = slot_bytes or np.dtype([*fields.items()]).itemsize
    return np.dtype({"names": [*fields], "formats": [*fields.values()], "itemsize": itemsize})
