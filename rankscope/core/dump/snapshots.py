"""Copies a dump that may be in use, leaving out the room that it has not used."""

import os
import tempfile
from pathlib import Path
from typing import BinaryIO

from rankscope.core.dump import layout
from rankscope.core.dump.dump_file import DumpFile
from rankscope.core.dump.layout import Section, SectionKind
from rankscope.core.dump.observations import add_observation
from rankscope.core.inputs.reading import InputFile

# Whatever is referred to is copied after what refers to it, so no copied record dangles.
_COPIED_LAST = ("groups", "facts", "calls", "stacks", "strings")


def write_snapshot(source: Path, target: Path, *, is_live: bool) -> None:
    """Replaces `target` in one step."""
    descriptor, scratch = tempfile.mkstemp(dir=target.parent, prefix=".copying-")
    try:
        with open(descriptor, "wb") as copy, source.open("rb", buffering=0) as original:
            dump = _opened(source)
            start = original.read(layout.HEADER_BYTES)
            copy.write(start)
            names = sorted(
                dump.sections,
                key=lambda name: _COPIED_LAST.index(name) if name in _COPIED_LAST else -1,
            )
            for name in names:
                _copy_section(original, copy, dump.sections[name])
            copy.truncate(os.fstat(original.fileno()).st_size)
        if is_live:
            add_observation(Path(scratch), "copied")
        os.replace(scratch, target)
    finally:
        Path(scratch).unlink(missing_ok=True)


def refresh_status(source: Path, target: Path) -> None:
    """Updates a copy's heartbeat, threads and notes, which suffices while the rank is idle."""
    with source.open("rb", buffering=0) as original, target.open("r+b") as copy:
        header = original.read(layout.SECTION_BYTES)
        dump, old = _opened(source), _opened(target)
        for name in dump.sections.keys() & old.sections.keys() & {"threads", "notes"}:
            if name == "threads" or dump.sections[name].head != old.sections[name].head:
                _copy_section(original, copy, dump.sections[name])
        # These only grow. The last page may have been incomplete.
        for name in ("stacks", "strings"):
            known = max(0, old.sections[name].used_bytes - 4096)
            _copy_section(original, copy, dump.sections[name], skip=known)
        copy.seek(0)
        copy.write(header)


def _opened(path: Path) -> DumpFile:
    return DumpFile(InputFile(path, str(path)))


def _copy_section(original: BinaryIO, copy: BinaryIO, section: Section, skip: int = 0) -> None:
    def head() -> int:
        original.seek(section.described_at + layout.SECTION_HEAD_AT)
        return int.from_bytes(original.read(8), "little")

    before = head()
    original.seek(section.offset + skip)
    copy.seek(section.offset + skip)
    copy.write(original.read(max(0, section._replace(head=before).used_bytes - skip)))
    # With the later head, the reader distrusts the slots that were overwritten as we copied.
    copied_head = head() if section.kind == SectionKind.WRAPPING else before
    copy.seek(section.described_at + layout.SECTION_HEAD_AT)
    copy.write(copied_head.to_bytes(8, "little"))
