"""The fixed structures of a dump. They mirror native/recorder/dump_format.h."""

import enum
import struct
from typing import NamedTuple

from rankscope.core.errors import InputError, NewerFormatError

DUMP_SUFFIX = ".rsdump"
MAGIC = b"\x89RSCOPE\n"
FORMAT_VERSION = 1
HEADER_BYTES = 48 << 10
SECTION_BYTES = 512
SECTION_HEAD_AT = 48
TEXT_SLOT_BYTES = 128
TEXT_CHUNK_BYTES = 112

_HEADER = struct.Struct("<8sIIQQqqQqQQQiIiiIIQQ")
_SECTION = struct.Struct("<24sIIQQQQ448s")


class Header(NamedTuple):
    magic: bytes
    version: int
    section_count: int
    file_bytes: int
    first_tick: int
    first_monotonic: int
    first_realtime: int
    heartbeat: int
    step: int
    detached_at: int
    exited_at: int
    signalled_at: int
    exit_code: int
    exit_stack: int
    signal: int
    signal_sender: int
    signal_stack: int
    signal_thread: int
    activity: int
    device_polled_at: int


class SectionKind(enum.IntEnum):
    BYTES = 0
    WRAPPING = 1
    KEPT = 2


class Section(NamedTuple):
    name: str
    kind: int
    slot_bytes: int
    offset: int
    size: int
    head: int
    lost: int
    columns: str
    described_at: int
    """Where this description lies in the header."""

    @property
    def capacity(self) -> int:
        return self.size // self.slot_bytes

    @property
    def used_bytes(self) -> int:
        return min(self.head, self.capacity) * self.slot_bytes


def parse_header(data: bytes, name: str) -> Header:
    if not data.startswith(MAGIC):
        raise InputError(name, "its process died before it had written the dump's header")
    version = int.from_bytes(data[8:12], "little")
    if version > FORMAT_VERSION:
        raise NewerFormatError(
            name,
            f"dump format {version} is newer than this rankscope reads ({FORMAT_VERSION}); "
            "upgrade rankscope",
        )
    if len(data) < SECTION_BYTES:
        raise InputError(name, f"the dump is cut off inside its header, after {len(data)} bytes")
    return Header(*_HEADER.unpack_from(data))


def parse_sections(data: bytes, header: Header) -> dict[str, Section]:
    """Those whose description is whole and makes sense."""
    sections = {}
    described = min(header.section_count + 1, len(data) // SECTION_BYTES)
    for at in range(SECTION_BYTES, described * SECTION_BYTES, SECTION_BYTES):
        name, kind, slot_bytes, offset, size, head, lost, columns = _SECTION.unpack_from(data, at)
        fits = 8 <= slot_bytes <= min(size, 4096) and offset + size <= header.file_bytes < 1 << 40
        if fits and slot_bytes % 8 == 0 and head < 1 << 62:
            sections[_text(name)] = Section(
                _text(name), kind, slot_bytes, offset, size, head, lost, _text(columns), at
            )
    return sections


def pack_header(header: Header) -> bytes:
    return _HEADER.pack(*header).ljust(SECTION_BYTES, b"\0")


def describe(section: Section) -> bytes:
    _, *numbers, _, _ = section
    return _SECTION.pack(section.name.encode(), *numbers, section.columns.encode())


def _text(padded: bytes) -> str:
    return padded.partition(b"\0")[0].decode("ascii", "replace")
