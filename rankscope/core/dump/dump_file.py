"""The committed records of one dump, whose writer may be alive, killed or long gone.

It reads and never maps: a file that shrinks under a mapping would kill the reader.
"""

import json
from collections.abc import Iterable
from typing import Any, BinaryIO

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

    def columns(self, name: str) -> dict[str, str]:
        """Each column's type, up to the first that this release does not know."""
        columns: dict[str, str] = {}
        room = self.sections[name].slot_bytes - 8
        for column in self.sections[name].columns.split(","):
            title, _, kind = column.partition(":")
            room -= np.dtype(_COLUMN_TYPES.get(kind, "V9999")).itemsize
            if room < 0 or title in ("", ID, *columns):
                break
            columns[title] = kind
        return columns

    def records(self, name: str, **required: str) -> Rows:
        """Oldest first. No rows if the ring is absent or lacks a `required` column of that type."""
        columns = self.columns(name) if name in self.sections else None
        if columns is None or not required.items() <= columns.items():
            return np.zeros(0, _record_type(required))
        section = self.sections[name]
        return self._committed(section, _record_type(columns, section.slot_bytes))

    def texts(self, name: str, wanted: Iterable[int] | None = None) -> dict[int, bytes]:
        """The whole texts in a ring of text chunks, by id."""
        section = self.sections.get(name)
        if not section or section.slot_bytes != layout.TEXT_SLOT_BYTES:
            return {}
        chunks = self._committed(section, _TEXT_SLOT)
        ids, lengths, payload = chunks[ID], chunks["length"], chunks["bytes"]
        starts = chunks["part"] == 0
        if wanted is not None:
            starts &= np.isin(ids, np.fromiter(wanted, np.uint64))
        first = np.flatnonzero(starts)
        parts = np.maximum(1, -(-lengths[first].astype(np.int64) // layout.TEXT_CHUNK_BYTES))
        last = np.minimum(first + parts - 1, len(chunks) - 1)
        whole = (ids[last] - ids[first]).astype(np.int64) == parts - 1
        return {
            int(ids[begin]): payload[begin : end + 1].tobytes()[: lengths[begin]]
            for begin, end in zip(first[whole].tolist(), last[whole].tolist(), strict=True)
        }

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
        data = self._read(0, section.used_bytes, section)
        slots = np.frombuffer(data, f"V{section.slot_bytes}", len(data) // section.slot_bytes)
        wraps = section.kind == SectionKind.WRAPPING
        # A live writer may have overwritten the oldest slots while we were copying them.
        oldest = max(self._head(section) - section.capacity, 0) if wraps else 0
        positions = np.arange(len(slots))
        if wraps:
            positions = np.roll(positions, -min(oldest % section.capacity, len(slots)))
        expected = oldest + (positions - oldest) % section.capacity + 1
        due = expected <= section.head
        valid = due & (slots.view(record_type)[ID][positions] == expected.astype(np.uint64))
        self.torn[section.name] = int(due.sum() - valid.sum())
        records: Rows = slots[positions[valid]].view(record_type)
        return records

    def _head(self, section: Section) -> int:
        now = self._read(section.described_at + layout.SECTION_HEAD_AT, 8)
        return min(max(section.head, int.from_bytes(now, "little")), 1 << 62)

    def _read(self, offset: int, size: int, section: Section | None = None) -> bytes:
        try:
            with self.file.open() as stream:
                if section:
                    offset += self._present_offset(stream, section)
                if not self.file.gzipped:
                    size = min(size, max(0, stream.seek(0, 2) - offset))
                stream.seek(max(offset, 0))
                return stream.read(size)
        except DamagedContentError:
            return b""
        except OSError as error:
            raise InputError(self.file.name, error.strerror or str(error)) from error

    def _present_offset(self, stream: BinaryIO, section: Section) -> int:
        """When its process ends, a dump is replaced by one whose sections lie closer together."""
        stream.seek(section.described_at + SECTION_PLACE_AT)
        offset = int.from_bytes(stream.read(8), "little")
        return offset if 0 < offset < section.offset else section.offset


def _record_type(columns: dict[str, str], slot_bytes: int = 0) -> np.dtype[Any]:
    packed = np.dtype(
        [(ID, "<u8"), *((name, _COLUMN_TYPES[kind]) for name, kind in columns.items())]
    )
    names = [ID, *columns]
    formats = [packed[name] for name in names]
    return np.dtype({"names": names, "formats": formats, "itemsize": slot_bytes or packed.itemsize})
