"""docs/dump-format.md is true and complete. The reader here uses nothing of rankscope's."""

import gzip
import json
import re
import struct
import tarfile
from pathlib import Path
from typing import NamedTuple

import pytest
from support.jobs import run_script
from support.manual import table_rows
from support.samples import ROOT

from rankscope.core.capture.settings import Settings
from rankscope.core.dump.layout import HEADER_BYTES
from rankscope.core.model.collectives import CollectiveFlag, Op, State
from rankscope.core.model.tables import DeviceKind, SpanKind
from rankscope_sanitizer.drift import records as drift
from rankscope_sanitizer.nan import records as nan
from rankscope_sanitizer.resources import kinds as resources

DUMPS = Path(__file__).with_name("dumps")
PAGE = ROOT / "docs/dump-format.md"
CODES = {
    "i1": "b", "i2": "h", "i4": "i", "i8": "q", "u1": "B", "u2": "H", "u4": "I", "u8": "Q",
    "f4": "f", "f8": "d", "tick": "Q", "string": "I", "stack": "I",
}  # fmt: skip
NUMBERED = {
    "op": Op, "state": State, "flags": CollectiveFlag, "span kind": SpanKind,
    "device kind": DeviceKind, "resource kind": resources.ResourceKind, "value": nan.Value,
    "cause": nan.Cause, "event": nan.Event, "slot kind": drift.Kind, "target": drift.Target,
}  # fmt: skip

EVERY_SOURCE = """
import torch, torch.distributed as dist, rankscope

with rankscope.profile("dumps", sanitize="all") as recording:
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    dist.all_reduce(torch.ones(1))
    recording.step()
    dist.destroy_process_group()
"""


class Section(NamedTuple):
    kind: str
    slot_bytes: int
    capacity: int
    head: int
    columns: list
    data: bytes

    def slots(self):
        last = self.head if self.kind == "wrapping" else min(self.head, self.capacity)
        for number in range(max(last - self.capacity, 0) + 1, last + 1):
            at = (number - 1) % self.capacity * self.slot_bytes
            if struct.unpack_from("<Q", self.data, at) == (number,):
                yield number, self.data[at + 8 : at + self.slot_bytes]

    def records(self):
        names, types = zip(*(column.split(":") for column in self.columns), strict=True)
        layout = struct.Struct("<" + "".join(CODES[one] for one in types))
        return {
            number: dict(zip(names, layout.unpack_from(slot), strict=True))
            for number, slot in self.slots()
        }

    def texts(self):
        chunks, texts = dict(self.slots()), {}
        for number, chunk in chunks.items():
            length, part = struct.unpack_from("<II", chunk)
            parts = range(number, number + -(-length // 112))
            if part == 0 and all(one in chunks for one in parts):
                texts[number] = json.loads(b"".join(chunks[one][8:] for one in parts)[:length])
        return texts


def sections_of(dump):
    magic, version, count, size = struct.unpack_from("<8sIIQ", dump)
    assert (magic, version, size) == (b"\x89RSCOPE\n", 1, len(dump))
    sections = {}
    for at in range(512, 512 * (count + 1), 512):
        name, kind, slot, offset, size, head, _, columns = struct.unpack_from(
            "<24sIIQQQQ448s", dump, at
        )
        sections[name.rstrip(b"\0").decode()] = Section(
            *(("bytes", "wrapping", "kept")[kind], slot, size // slot, head),
            re.findall(r"\w+:\w+", columns.decode()),
            dump[offset : offset + size],
        )
    return sections


def notes_of(sections):
    rings = (sections[name] for name in ("facts", "notes", "observations"))
    return [note for ring in rings for note in ring.texts().values()]


def slot_bytes_for(columns):
    """A record's number, and its columns padded to 8 bytes."""
    layout = "".join(CODES[column.split(":")[1]] for column in columns)
    return struct.calcsize(f"Q{layout}0Q")


def names_in(cell):
    return re.findall(r"`([^`]+)`", cell)


@pytest.fixture(scope="module")
def documented():
    """The kind, the capacity and the columns of each section."""
    rows = {}
    for name, kind, capacity, columns, _ in table_rows(PAGE, "Section"):
        listed = "".join(names_in(columns))
        listed = rows[listed][2] if columns.startswith("as ") else re.findall(r"\w+:\w+", listed)
        rows[name.strip("`")] = kind, int(capacity), listed
    return rows


@pytest.fixture(scope="module")
def frozen():
    dumps = [gzip.decompress(path.read_bytes()) for path in sorted(DUMPS.glob("*/*.gz"))]
    with tarfile.open(DUMPS / "faults.tar.gz") as archive:
        dumps += [archive.extractfile(member).read() for member in archive]
    return [sections_of(dump) for dump in dumps]


@pytest.fixture(scope="module")
def fresh(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fresh")
    job = run_script(folder, EVERY_SOURCE, env={"RANKSCOPE_DISABLE": "watcher"})
    assert job.status == 0, job.stderr
    return sections_of(next(job.dumps.glob("*.rsdump")).read_bytes())


def test_the_frozen_dumps_have_records_in_every_section_of_their_time(documented, frozen):
    filled = {name for sections in frozen for name, section in sections.items() if section.head}
    assert filled == {name for sections in frozen for name in sections} <= documented.keys()


def test_no_frozen_column_has_gone_or_changed_its_type(documented, frozen):
    for name, section in (pair for sections in frozen for pair in sections.items()):
        kind, _, columns = documented[name]
        assert section.kind == kind and set(section.columns) <= set(columns), name


def test_todays_sections_are_as_documented(documented, fresh):
    written = {name: (one.kind, one.capacity, one.columns) for name, one in fresh.items()}
    assert written == {name: documented.get(name) for name in written}


def test_all_sections_fit_into_one_dump(documented, frozen, fresh):
    slot_bytes = {name: slot_bytes_for(columns) for name, (_, _, columns) in documented.items()}
    for sections in (*frozen, fresh):
        slot_bytes.update({name: section.slot_bytes for name, section in sections.items()})
    sizes = {name: slot_bytes[name] * row[1] + 63 for name, row in documented.items()}
    assert 512 * (len(sizes) + 1) <= HEADER_BYTES
    for sanitize, left_out in (
        (("all", "hashes"), "^$"),
        (("nan",), "training|hash"),
        ((), "training|hash|nan_|drift_|resource"),
    ):
        needed = sum(size for name, size in sizes.items() if not re.search(left_out, name))
        assert HEADER_BYTES + needed <= Settings(sanitize=sanitize).dump_bytes, sanitize
    assert Settings().dump_bytes == 32 << 20


def test_every_note_and_key_of_a_process_is_documented(frozen, fresh):
    notes = [note for sections in (*frozen, fresh) for note in notes_of(sections)]
    kinds = {name for row in table_rows(PAGE, "Note") for name in names_in(row[0])}
    assert {note["kind"] for note in notes} <= kinds
    packages = ("flight_recorder", "profiler", "rankscope", "sanitizer")
    source = "".join(path.read_text() for one in packages for path in (ROOT / one).rglob("*.py"))
    rare = set(re.findall(r'\.(?:note|observe)\(\s*"(\w+)"', source))
    rare |= set(re.findall(r'^    KIND\b[^=\n]*= "(\w+)"', source, re.MULTILINE))
    assert "handling" in rare and rare <= kinds
    keys = {name for row in table_rows(PAGE, "Key") for name in names_in("".join(row))}
    written = {key for note in notes if note["kind"] == "process" for key in note}
    assert written - {"kind", "tick", "step"} <= keys


def test_the_numbers_are_as_documented():
    assert {column.replace("`", ""): values for column, values in table_rows(PAGE, "Column")} == {
        column: ", ".join(f"{one.value} {one.name.lower()}" for one in kind)
        for column, kind in NUMBERED.items()
    }


def test_the_page_is_enough_to_find_where_a_rank_waits():
    sections = sections_of(gzip.decompress((DUMPS / "stall/0.rsdump.gz").read_bytes()))
    frames, strings = sections["stacks"].records(), sections["strings"].data

    def string(id):
        return strings[8 * id + 4 :][: struct.unpack_from("<I", strings, 8 * id)[0]].decode()

    def functions(stack):
        return (
            [string(frames[stack]["function"]), *functions(frames[stack]["caller"])]
            if stack
            else []
        )

    collectives = sections["collectives"].records()
    assert len(collectives) == sections["collectives"].capacity < sections["collectives"].head
    last = collectives[max(collectives)]
    assert (last["op"], last["step"]) == (1, 30)
    assert {"backward", "main"} <= set(functions(last["stack"]))
    assert sections["calls"].texts()[last["call"]][0] == [["float32", [9], 1]]
    [receive] = sections["overdue"].records().values()
    assert (receive["op"], receive["peer"], receive["step"]) == (12, 1, 0)
