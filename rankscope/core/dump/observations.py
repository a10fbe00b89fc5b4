"""Notes that the watcher adds to a dump: what its own process cannot know or cannot say."""

import json
import struct
from pathlib import Path

from rankscope.core.dump import layout
from rankscope.core.dump.dump_file import DumpFile
from rankscope.core.inputs.reading import InputFile

_CHUNK = struct.Struct(f"<QII{layout.TEXT_CHUNK_BYTES}s")


def add_observation(path: Path, kind: str, **data: object) -> None:
    """It is dated by the last heartbeat. Each dump has one watcher, so this takes no lock."""
    dump = DumpFile(InputFile(path, str(path)))
    section = dump.sections.get("observations")
    note = {"kind": kind, "tick": dump.header.heartbeat, "step": dump.header.step, **data}
    text = json.dumps(note, separators=(",", ":")).encode()
    starts = range(0, len(text), layout.TEXT_CHUNK_BYTES)
    if section is None or len(starts) > section.capacity:
        return
    with path.open("r+b", buffering=0) as file:
        for part, start in enumerate(starts):
            index = section.head + part
            file.seek(section.offset + index % section.capacity * section.slot_bytes)
            file.write(
                _CHUNK.pack(
                    index + 1, len(text), part, text[start : start + layout.TEXT_CHUNK_BYTES]
                )
            )
        file.seek(section.described_at + layout.SECTION_HEAD_AT)
        file.write((section.head + len(starts)).to_bytes(8, "little"))
