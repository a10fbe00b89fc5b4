"""Brings the copy of a running rank's dump up to date, by writing only what has changed.

Another host may read the copy at any moment, and this one may die at any moment. So the order of
the writes keeps the copy usable: records before the head that shows them, what is referred to
before what refers to it, and the heartbeat last. Until then the rank merely looks silent.
"""

import contextlib
import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from rankscope.core.dump import layout
from rankscope.core.dump.layout import Header, Section, SectionKind
from rankscope.core.dump.observations import layout_of, write_observation
from rankscope.core.dump.snapshots import (
    COPIED_LAST,
    in_copying_order,
    read_section,
    taking_turns,
    write_snapshot,
)
from rankscope.core.model.ending_notes import Copied
from rankscope.core.model.tables import Rows

_STATUS = ("threads", "notes", "stacks", "strings")
_NOTES = ("notes", "observations")
_BLOCK_BYTES = 256
_REQUEST_BYTES = 1 << 20
"""What a network filesystem sends in one request, which the death of this host cannot tear."""
_COUNTERS = slice(layout.SECTION_HEAD_AT, layout.SECTION_HEAD_AT + 16)
_WEIGHTS = np.frombuffer(os.urandom(2 * _BLOCK_BYTES), np.uint64)


class _Write(NamedTuple):
    offset: int
    data: bytes


class _Known(NamedTuple):
    """What the copy holds of a section. Rows change in place, so its head alone does not tell."""

    description: bytes
    hashes: Rows


class _Changes(NamedTuple):
    records: list[_Write]
    description: list[_Write]


class LiveCopy:
    def __init__(self, target: Path) -> None:
        self._target = target
        self._known: dict[str, _Known] = {}
        self._stamp: object = None
        self._progress: object = None

    def update(self, source: Path, *, status_only: bool = False) -> None:
        """`status_only`: its heartbeat, threads and notes, unless the rank has moved meanwhile."""
        with taking_turns(source), source.open("rb", buffering=0) as original:
            if self._has_copy_of(original):
                self._update(original, status_only)
                return
        self._stamp = self._progress = None
        write_snapshot(source, self._target, is_live=True)

    def _has_copy_of(self, original: BinaryIO) -> bool:
        """Not of a dump that is cut short, whose damage must show in the copy."""
        with contextlib.suppress(FileNotFoundError):
            status, size = self._target.lstat(), os.fstat(original.fileno()).st_size
            is_whole = size >= layout_of(original)[0].file_bytes
            return stat.S_ISREG(status.st_mode) and status.st_size == size and is_whole
        return False

    def _update(self, original: BinaryIO, status_only: bool) -> None:
        # First, so that all that is copied is at least as new as the heartbeat.
        start = os.pread(original.fileno(), layout.HEADER_BYTES, 0)
        header = layout.parse_header(start, self._target.name)
        sections = in_copying_order(layout.parse_sections(start, header))
        stamp, self._stamp = self._stamp, None  # nothing is known if this fails half way
        with self._target.open("r+b", buffering=0) as copy:
            if stamp != self._present_stamp():  # the rank copies too, when it leaves `profile`
                self._learn(copy)
            elif status_only and _progress_of(header) == self._progress:
                sections = [section for section in sections if section.name in _STATUS]
            changes = {
                section.name: self._changes(original, section, start) for section in sections
            }
            middle = [name for name in changes if name not in (*COPIED_LAST, *_NOTES)]
            for names in (COPIED_LAST[::-1], middle, _NOTES):
                stage = [changes[name] for name in names if name in changes]
                _write_through(copy, (write for change in stage for write in change.records))
                _write_through(copy, (write for change in stage for write in change.description))
            if any(changes.get("observations", ())):  # they have replaced the copy's own note
                write_observation(copy, Copied.KIND, {})
            _write(copy, _Write(0, start[: layout.SECTION_BYTES]))
        self._stamp, self._progress = self._present_stamp(), _progress_of(header)

    def _present_stamp(self) -> object:
        status = self._target.lstat()
        return status.st_ino, status.st_mtime_ns

    def _learn(self, copy: BinaryIO) -> None:
        self._known = {}
        for name, section in layout_of(copy)[1].items():
            description = os.pread(copy.fileno(), layout.SECTION_BYTES, section.described_at)
            records = os.pread(copy.fileno(), section.used_bytes, section.offset)
            self._known[name] = _Known(description, _hashes(records))

    def _changes(self, original: BinaryIO, section: Section, start: bytes) -> _Changes:
        head, records = read_section(original, section)
        if section.kind == SectionKind.WRAPPING:
            records = _without_overtaken_slots(records, section._replace(head=head))
        description = bytearray(start[section.described_at :][: layout.SECTION_BYTES])
        description[layout.SECTION_HEAD_AT : layout.SECTION_HEAD_AT + 8] = head.to_bytes(
            8, "little"
        )
        before = self._known.get(section.name, _Known(b"", _hashes(b"")))
        now = self._known[section.name] = _Known(bytes(description), _hashes(records))
        changes = _Changes([], [])
        for begin, end in _differing_stretches(before.hashes, now.hashes):
            changes.records.append(_Write(section.offset + begin, records[begin:end]))
        if not before.description:
            changes.description.append(_Write(section.described_at, now.description))
        elif before.description != now.description:
            at = section.described_at + _COUNTERS.start
            changes.description.append(_Write(at, now.description[_COUNTERS]))
        return changes


def _progress_of(header: Header) -> object:
    return header.activity, header.step, header.detached_at, header.section_count


def _without_overtaken_slots(records: bytes, ring: Section) -> bytes:
    """One that the rank overwrote as we read it may be torn, and the copy's old head trusts it."""
    count = len(records) // ring.slot_bytes
    words = np.frombuffer(records, np.uint64, count * ring.slot_bytes // 8)
    stride = ring.slot_bytes // 8
    overtaken = np.flatnonzero(words[::stride] <= max(ring.head - ring.capacity, 0))
    if not len(overtaken):
        return records
    words = words.copy()
    words[overtaken * stride] = 0
    return words.tobytes()


def _hashes(data: bytes) -> Rows:
    """Of each block. With random weights, a change goes unnoticed once in 2^32 times at most."""
    words = np.frombuffer(data + bytes(-len(data) % _BLOCK_BYTES), np.uint32)
    hashes: Rows = np.einsum("bw,w->b", words.reshape(-1, len(_WEIGHTS)), _WEIGHTS)
    return hashes


def _differing_stretches(before: Rows, now: Rows) -> Iterator[tuple[int, int]]:
    shared = min(len(before), len(now))
    differs = np.ones(len(now), bool)
    differs[:shared] = before[:shared] != now[:shared]
    edges = np.flatnonzero(np.diff(differs, prepend=False, append=False)) * _BLOCK_BYTES
    return zip(edges[::2].tolist(), edges[1::2].tolist(), strict=True)


def _write_through(copy: BinaryIO, writes: Iterable[_Write]) -> None:
    """A network filesystem sends what it has cached in any order, so this waits for it."""
    is_pending = False
    for offset, data in writes:
        # A slot's new commit word must land no later than the rest, or the old one vouches for it.
        while len(data) > (room := _REQUEST_BYTES - offset % _REQUEST_BYTES):
            _write(copy, _Write(offset, data[:room]))
            os.fdatasync(copy.fileno())
            offset, data = offset + room, data[room:]
        _write(copy, _Write(offset, data))
        is_pending = True
    if is_pending:
        os.fdatasync(copy.fileno())


def _write(copy: BinaryIO, write: _Write) -> None:
    offset, data = write
    while data:
        written = os.pwrite(copy.fileno(), data, offset)
        offset, data = offset + written, data[written:]
