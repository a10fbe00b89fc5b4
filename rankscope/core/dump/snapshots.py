"""Copies a dump that may be in use, leaving out the room that it has not used.

A rank calls this when it leaves `profile`, so it needs only the standard library.
"""

import contextlib
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from rankscope.core.dump import layout
from rankscope.core.dump.layout import Section, SectionKind
from rankscope.core.dump.observations import layout_of, write_observation
from rankscope.core.model.ending_notes import Copied
from rankscope.core.scratch import private_file

# Whatever is referred to is copied after what refers to it, so no copied record dangles.
COPIED_LAST = ("groups", "facts", "calls", "stacks", "strings")
_FILE_BYTES_AT = 16
_PAGE_BYTES = 4096
SECTION_PLACE_AT = 32
_SPARE_OBSERVATION_BYTES = 8 * layout.TEXT_SLOT_BYTES
_FILE_LOCK = struct.Struct("hhqqi4x")


def write_snapshot(source: Path, target: Path, *, is_live: bool) -> None:
    """Replaces `target` in one step. The copy of a finished dump is as small as its records."""
    with (
        taking_turns(source),
        source.open("rb", buffering=0) as original,
        private_file(target, unique=target.stem) as copy,
    ):
        header, sections = layout_of(original)
        size = os.fstat(original.fileno()).st_size
        original.seek(0)
        copy.write(original.read(layout.HEADER_BYTES))
        # Damage must still show in the copy.
        is_whole = len(sections) == header.section_count and size >= header.file_bytes
        if is_whole and not is_live:
            _copy_compactly(original, copy, list(sections.values()))
            source.stat()  # a dump that is deleted while we shrink it must not come back
            return
        for section in in_copying_order(sections):
            _copy_section(original, copy, section)
        copy.truncate(size)
        if is_live:
            write_observation(copy, Copied.KIND, {})


def update_copy(source: Path, target: Path, earlier_heads: dict[str, int]) -> dict[str, int]:
    """For a dump that is at rest, as it was when it had the `earlier_heads`. Returns its heads.

    A job may leave `profile` in every step, so of a wrapping ring only the new slots are copied.
    """
    if not earlier_heads or not target.exists():
        write_snapshot(source, target, is_live=True)
    with (
        taking_turns(source),
        source.open("rb", buffering=0) as original,
        target.open("r+b") as copy,
    ):
        (_, sections), (_, copied) = layout_of(original), layout_of(copy)
        for name, section in sections.items():
            if name == "observations" or not earlier_heads:  # the copy has some of its own
                continue
            if name in copied and section.kind == SectionKind.WRAPPING:
                first = min(earlier_heads.get(name, 0), copied[name].head)
                _copy_slots(original, copy, section, first)
            else:
                _copy_changed_pages(original, copy, section)
            if section != copied.get(name):
                _copy_bytes(original, copy, section.described_at, layout.SECTION_BYTES)
        _copy_bytes(original, copy, 0, layout.SECTION_BYTES)
    return {name: section.head for name, section in sections.items()}


def in_copying_order(sections: dict[str, Section]) -> list[Section]:
    first = [name for name in sections if name not in COPIED_LAST]
    return [sections[name] for name in (*first, *COPIED_LAST) if name in sections]


def read_section(original: BinaryIO, section: Section) -> tuple[int, bytes]:
    """The head that a copy must show, and the part that is in use."""

    def head() -> int:
        original.seek(section.described_at + layout.SECTION_HEAD_AT)
        return int.from_bytes(original.read(8), "little")

    before = head()
    original.seek(section.offset)
    records = original.read(section._replace(head=before).used_bytes)
    # With the later head, the reader distrusts the slots that were overwritten as we copied.
    return head() if section.kind == SectionKind.WRAPPING else before, records


@contextlib.contextmanager
def taking_turns(source: Path) -> Iterator[None]:
    """A rank and its watcher may both copy, and the older copy must not replace the newer.

    This lock is independent of the `flock` by which a dump shows that its process is alive.
    """
    with contextlib.ExitStack() as undo:
        with contextlib.suppress(ImportError, AttributeError, OSError):  # as for a read-only file
            import fcntl

            file = undo.enter_context(source.open("r+b", buffering=0))
            lock, unlock = (
                _FILE_LOCK.pack(kind, os.SEEK_SET, 0, 1, 0)
                for kind in (fcntl.F_WRLCK, fcntl.F_UNLCK)
            )
            fcntl.fcntl(file, fcntl.F_OFD_SETLKW, lock)
            undo.callback(fcntl.fcntl, file, fcntl.F_OFD_SETLK, unlock)  # a fork may share it
        yield


def _copy_compactly(original: BinaryIO, copy: BinaryIO, sections: list[Section]) -> None:
    """A ring that has not wrapped is valid with any capacity that holds its records."""
    offset = layout.HEADER_BYTES
    for section in sections:
        spare = _SPARE_OBSERVATION_BYTES if section.name == "observations" else 0
        size = min(section.size, max(section.used_bytes, section.slot_bytes) + spare)
        original.seek(section.offset)
        copy.seek(offset)
        copy.write(original.read(section.used_bytes))
        copy.seek(section.described_at + SECTION_PLACE_AT)
        copy.write(struct.pack("<QQ", offset, size))
        offset += size + -size % 64
    copy.seek(_FILE_BYTES_AT)
    copy.write(offset.to_bytes(8, "little"))
    copy.truncate(offset)


def _copy_slots(original: BinaryIO, copy: BinaryIO, ring: Section, first: int) -> None:
    count = min(ring.head - first, ring.capacity)
    start = (ring.head - count) % ring.capacity
    before_wrap = min(count, ring.capacity - start)
    for slot, slots in ((start, before_wrap), (0, count - before_wrap)):
        _copy_bytes(original, copy, ring.offset + slot * ring.slot_bytes, slots * ring.slot_bytes)


def _copy_bytes(original: BinaryIO, copy: BinaryIO, offset: int, size: int) -> None:
    original.seek(offset)
    copy.seek(offset)
    copy.write(original.read(max(0, size)))


def _copy_changed_pages(original: BinaryIO, copy: BinaryIO, section: Section) -> None:
    new, old = (
        os.pread(file.fileno(), section.used_bytes, section.offset) for file in (original, copy)
    )
    for at in range(0, len(new), _PAGE_BYTES) if new != old else ():
        if (page := new[at : at + _PAGE_BYTES]) != old[at : at + _PAGE_BYTES]:
            copy.seek(section.offset + at)
            copy.write(page)


def _copy_section(original: BinaryIO, copy: BinaryIO, section: Section) -> None:
    head, records = read_section(original, section)
    copy.seek(section.offset)
    copy.write(records)
    copy.seek(section.described_at + layout.SECTION_HEAD_AT)
    copy.write(head.to_bytes(8, "little"))
