"""Invalid, cut and oddly saved files, and the limits."""

import gzip
import json
import random
import re
import tempfile
import zlib
from decimal import Decimal
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import trace_damage
from support.command_line import rankscope_cli
from support.effort import scaled
from support.kineto_traces import operator, trace_text, training_step

import rankscope
from rankscope._native import kineto
from rankscope.core.errors import InputError

CLEAN = trace_text(training_step(), rank=1)


def load(data):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace")
        path.write_bytes(data if isinstance(data, bytes) else data.encode())
        return rankscope.load(path)


def contents(run):
    return [
        (rank.number, run.strings[row["name"]], row["start"], row["end"])
        for rank in run
        for rows in (rank.spans, rank.operators, rank.device_events)
        for row in rows
    ]


SAVED_AS = {
    "gzip": lambda text: gzip.compress(text.encode()),
    "gzip in parts": lambda text: b"".join(
        map(gzip.compress, (text[:99].encode(), text[99:].encode()))
    ),
    "byte order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16, big end first": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "one line, sorted keys": lambda text: json.dumps(json.loads(text), sort_keys=True),
    "a comma too many": lambda text: text.replace("}\n ],", "},\n ],"),
    "numbers as text": lambda text: re.sub(r"(?<=: )(\d+)(?=,?$)", r'"\1"', text, flags=re.M),
    "nan": lambda text: text.replace('"bytes"', '"bandwidth": -nan, "occupancy": inf, "bytes"'),
    "long metadata first": lambda text: f'{{"notes": "{"x" * 200_000}",{text[1:]}',
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_the_way_it_was_saved_changes_nothing(form):
    saved = SAVED_AS[form](CLEAN)
    assert saved != CLEAN
    run = load(saved)
    assert (contents(run), run.gaps) == (contents(load(CLEAN)), [])


@pytest.mark.parametrize(
    "name",
    [
        rb"C:\Users\me\train.py(3): main",
        rb"C:\new\tools",
        rb"torch\nn\functional.py(9): relu",
        b"tab\there, newline\nand \x1b[31m",
        b"broken \xff\xc3 text",
        b'say "hi"',
        b'5" nail',
        b'{"a": "b", "c": 1}',
        b'x"}',
        b"folder\\",
    ],
)
def test_names_that_torch_fails_to_escape_are_kept(name):
    run = load(CLEAN.encode().replace(b"aten::addmm", name))
    text = name.decode(errors="replace")
    expected = [
        (r, text if n == "aten::addmm" else n, *times) for r, n, *times in contents(load(CLEAN))
    ]
    assert contents(run) == expected
    assert not any("skipped" in gap.text for gap in run.gaps)


def test_what_is_repaired_or_skipped_is_said():
    text = CLEAN.replace('"Sequence number": 3', '"Input Dims": [[1, , "x": 3', 1)
    text = text.replace('"ts": 4000000600', '"t": ').replace('"schemaVersion"', '"note": a "b" {c')
    run = load(text)
    assert contents(run) == [row for row in contents(load(CLEAN)) if "Optimizer" not in row[1]]
    assert run.gaps[0].text.endswith(
        "first at byte 13: repaired 1 event, skipped 1 event, skipped 1 metadata value"
    )


def test_a_cut_file_gives_every_whole_event():
    text = trace_text([operator("a", start, 1) for start in range(4)])
    ends = [at + len("{}\n  }") for at in range(len(text)) if text.startswith("{}\n  }", at)]
    for length in range(ends[0], len(text), 3):
        run = load(text[:length])
        assert len(run.ranks[0].operators) == sum(end <= length for end in ends)
        assert "is cut short" in run.gaps[0].text


def test_a_cut_gzip_file_gives_what_it_holds():
    zipped = gzip.compress(trace_text([operator("a", at, 1) for at in range(5000)]).encode())
    held = zlib.decompressobj(31).decompress(zipped[:5000])
    assert len(load(zipped[:5000]).ranks[0].operators) == held.count(b"{}\n  }") > 100


def test_a_trace_of_another_tool_is_refused(tmp_path):
    path = tmp_path / "page.json"
    path.write_text('{"traceEvents": [{"ph": "X", "cat": "v8", "name": "a", "ts": 1, "dur": 1}]}')
    reply = rankscope_cli("analyze", path)
    assert (reply.status, reply.stdout) == (2, "")
    assert reply.stderr.startswith(f"rankscope: {path}: a trace, but not one of torch.profiler")


def test_deep_nesting_costs_only_its_value():
    run = load(CLEAN.replace('"bytes"', f'"deep": {"[" * 100_000}{"]" * 100_000}, "bytes"'))
    assert contents(run) == contents(load(CLEAN))


def test_a_huge_value_is_refused():
    with pytest.raises(InputError, match="a single value of over 64 MiB"):
        load(b'{"traceEvents": [{"name": "' + b"x" * (65 << 20))


def test_a_gzip_bomb_is_refused():
    with pytest.raises(InputError, match="expands over 500 times"):
        load(gzip.compress(b'{"traceEvents": [') + gzip.compress(b" " * (1 << 20)) * 70)


_JSON = st.recursive(
    st.none() | st.booleans() | st.floats() | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=6,
)


@given(st.text(), st.integers(1, 2**61), st.integers(0, 2**40), _JSON, st.booleans())
def test_valid_json_is_read_as_python_reads_it(name, start, length, extra, as_ascii):
    event = {**operator(f"<{name}>", 0, "DUR", extra=extra), "ts": "TS"}
    text = json.dumps({"traceEvents": [event]}, ensure_ascii=as_ascii)
    for key, number in (('"ts": "TS"', start), ('"dur": "DUR"', length)):
        text = text.replace(key, f"{key.split()[0]} {Decimal(number).scaleb(-3)}", 1)
    assert contents(load(text)) == [(0, f"<{name}>", start, start + length)]


@given(st.integers(0, 2**32), st.integers(1, 300))
def test_the_size_of_the_pieces_changes_nothing(seed, size):
    data = trace_damage.damaged_bytes(CLEAN.encode(), random.Random(seed))

    def parsed(piece):
        parser = kineto.TraceParser(["kernel"], ["distributedInfo"])
        for at in range(0, len(data), piece):
            parser.feed(data[at : at + piece])
        parser.finish()
        rows = parser.take_host_rows(99), parser.take_device_rows(99), parser.take_memory_rows(99)
        return rows, parser.labels(), parser.metadata(), parser.damage.skipped_events

    assert parsed(size) == parsed(len(data) + 1)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "write", [trace_damage.write_damaged_traces, trace_damage.write_damaged_export]
)
@settings(max_examples=scaled(15, 200))
@given(seed=st.integers(0, 2**32))
def test_any_damage_gives_sound_tables_or_a_message(write, seed):
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder), random.Random(seed))
        trace_damage.load_and_check(folder)
