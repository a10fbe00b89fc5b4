"""Notes that the watcher adds to a dump: what its own process cannot know or cannot say."""

import json
import struct
from pathlib import Path
from typing import BinaryIO

from rankscope.core.dump import layout
from rankscope.core.dump.layout import Header, Section
from rankscope.core.model.notes import Note

_CHUNK = struct.Struct(f"<QII{layout.TEXT_CHUNK_BYTES}s")


def add_observation(path: Path, note: Note) -> None:
    with path.open("r+b", buffering=0) as file:
        write_observation(file, note.KIND, note.content())


def write_observation(file: BinaryIO, kind: str, data: dict[str, object]) -> None:
    """It is dated by the last heartbeat. Each dump has one watcher, so this takes no lock."""
    header, sections = layout_of(file)
    section = sections.get("observations")
    note = {"kind": kind, "tick": header.heartbeat, "step": header.step, **data}
    text = json.dumps(note, separators=(",", ":")).encode()
    starts = range(0, len(text), layout.TEXT_CHUNK_BYTES)
    if section is None or len(starts) > section.capacity:
        return
    for part, start in enumerate(starts):
        index = section.head + part
        piece = text[start : start + layout.TEXT_CHUNK_BYTES]
        file.seek(section.offset + index % section.capacity * section.slot_bytes)
        file.write(_CHUNK.pack(index + 1, len(text), part, piece))
    file.seek(section.described_at + layout.SECTION_HEAD_AT)
    file.write((section.head + len(starts)).to_bytes(8, "little"))


def layout_of(file: BinaryIO) -> tuple[Header, dict[str, Section]]:
    file.seek(0)
    start = file.read(layout.HEADER_BYTES)
    header = layout.parse_header(start, str(file.name))
    return header, layout.parse_sections(start, header)
