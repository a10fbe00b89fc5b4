"""Hand-made runs with everything that is hard to draw, and the command around the export."""

import gzip
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.command_line import rankscope_cli
from support.kineto_traces import nanoseconds, training_step, write_trace
from support.trace_processor import FORMATS, assert_same_as_run, query

import rankscope
from rankscope.core.errors import UsageError
from rankscope.core.model import tables
from rankscope.core.model.collectives import Group, Op, State
from rankscope.core.model.finding import Finding, Focus
from rankscope.core.model.frames import Frame
from rankscope.core.model.process import Ending, Fate
from rankscope.core.model.run import Run
from rankscope.core.model.tables import SAMPLE_PERIOD_NS, UNKNOWN, SpanKind
from rankscope_profiler.export import chrome_writer, export
from rankscope_profiler.export.drawing import FIRST_PID
from rankscope_profiler.export.model import Track, slices_between
from rankscope_profiler.export.nesting import nested_tracks

NOW = 1_800_000_000_000_000_001
HOURS = 30 * 3600 * 10**9 + 7
ODD_NAME = 'a "b" \\n \n\t\x1b[0m é😀 \udcff'


def provide(rank, table, columns, *values):
    rows = table.rows(len(values))
    for column, own in zip(columns.split(), zip(*values, strict=True), strict=True):
        is_time = column in ("start", "end", "issued", "time")
        rows[column] = [one + NOW if is_time and one != UNKNOWN else one for one in own]
    rank.provide(table.name, rows)


@pytest.fixture(scope="module")
def awkward_run():
    run = Run()
    name, odd = run.strings.intern("op"), run.strings.intern(ODD_NAME)
    group = run.groups.intern(Group(ODD_NAME, (0, 1, 2)))
    main = Frame("train.py", 9, "main")
    inner = [run.stacks.intern((Frame("train.py", line, "f"), main)) for line in (2, 3)]
    for number in range(3):
        rank = run.rank(number)
        rank.process.clock, rank.process.last_seen = "one host", NOW + 2 * HOURS
        provide(
            rank,
            tables.COLLECTIVES,
            "issued end group seq op state peer",
            (50, 90 - number, group, 1, Op.ALL_REDUCE, State.DONE, UNKNOWN),
            (60, 95 + number, group, 2, Op.ALL_REDUCE, State.DONE, UNKNOWN),
            (70, UNKNOWN, group, 3, Op.BROADCAST, State.ISSUED, 0),
            (96, 99, group, 1, Op.RECV if number else Op.SEND, State.DONE, 0 if number else 1),
            (HOURS + number, UNKNOWN, group, 4, Op.BARRIER, State.STARTED, UNKNOWN),
        )
    rank = run.ranks[0]
    rank.ending, rank.thread_names = Ending(Fate.SIGNAL, signal=9), {0: ODD_NAME}
    overlapping = [(0, 30), (20, 45), (25, 50), (30, 30), (30, 40), (HOURS, HOURS + 1001)]
    deep = [(1000 + depth, 3000 - depth) for depth in range(600)]
    unended = [(HOURS + 5000, UNKNOWN), (HOURS + 5000, HOURS + 5009), (HOURS + 6000, HOURS + 6001)]
    spans = [(*times, odd) for times in (*overlapping, *deep, *unended)]
    provide(rank, tables.SPANS, "start end name", *spans)
    launches = [(start, start + 5, name, SpanKind.RUNTIME) for start in (100, 100, 200)]
    provide(rank, tables.OPERATORS, "start end name kind", *launches)
    kernels = [
        (100, 190, name, 0),
        (200, 250, name, 2),
        (200, 200, name, 2),
        (300, 310, odd, 2),
        (305, UNKNOWN, odd, 2),
    ]
    provide(rank, tables.DEVICE_EVENTS, "start end name launch", *kernels)
    provide(rank, tables.MEMORY, "time allocated", (5, 2**40 + 1), (HOURS, 0))
    tick = SAMPLE_PERIOD_NS
    samples = (
        (tick, 3 * tick, inner[0]),
        (4 * tick, 4 * tick, inner[1]),
        (20 * tick, 20 * tick, inner[1]),
    )
    provide(rank, tables.SAMPLES, "start end stack", *samples)
    return run


@pytest.mark.parametrize("suffix", FORMATS)
def test_an_awkward_run(awkward_run, suffix, tmp_path):
    path = tmp_path / f"trace.{suffix}"
    finding = Finding("hang", ODD_NAME, victims=(0, 1, 2), _focus=Focus(NOW + HOURS, 1))
    export(awkward_run, path, findings=[finding])
    assert_same_as_run(path, awkward_run)
    open_slices, samples, markers, groups = query(
        path,
        """select rank, extract_arg(arg_set_id, 'debug.state'),
             extract_arg(arg_set_id, 'args.state')
           from drawn where dur = -1 and category = 'collective' order by 1""",
        "select name, depth, ts, dur from drawn where category = 'sample' order by ts, depth",
        "select name, ts from drawn where category in ('finding', 'process') order by ts, rank",
        "select distinct track from drawn where name = 'barrier'",
    )
    assert [(row[0], row[1] or row[2]) for row in open_slices] == [
        (rank, "started and never finished") for rank in range(3)
    ]
    assert [
        (*row[:2], row[2] / SAMPLE_PERIOD_NS, row[3] / SAMPLE_PERIOD_NS) for row in samples
    ] == [
        ("train.py:9 in main", 0, 1, 4),
        ("train.py:2 in f", 1, 1, 3),
        ("train.py:3 in f", 1, 4, 1),
        ("train.py:9 in main", 0, 20, 1),
        ("train.py:3 in f", 1, 20, 1),
    ]
    shown = ODD_NAME.replace("\udcff", "\\xff")
    assert markers[:2] == [(f"hang: {shown}", HOURS), ("ended by a signal", 2 * HOURS)]
    assert groups == [(f"group {shown}",)]


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 12))))
def test_slices_on_one_track_never_partly_overlap(intervals):
    start, length = np.array(intervals, int).reshape(-1, 2).T
    lanes = list(nested_tracks(Track("t", slices_between(start, start + length), [])))
    drawn = [lane.slices[["start", "end"]].tolist() for lane in lanes]
    assert sorted(one for lane in drawn for one in lane) == sorted((a, a + n) for a, n in intervals)
    assert not [1 for lane in drawn for a, b in lane for c, d in lane if a < c < b < d]


@pytest.fixture
def traces(tmp_path):
    (tmp_path / "traces").mkdir()
    for rank in range(3):
        steps = [event for step in range(4) for event in training_step(step, at=2000 * step)]
        write_trace(tmp_path / f"traces/{rank}.json", steps, rank, world_size=3)
    return tmp_path / "traces"


def drawn_steps(path):
    events = json.loads(path.read_text())["traceEvents"]
    steps = sorted(
        (one["pid"] - FIRST_PID, one["name"]) for one in events if one.get("cat") == "step"
    )
    assert sum(one["name"] == "gemm" for one in events) == len(steps)
    return steps


def test_ranks_and_steps_select(traces, tmp_path):
    path = tmp_path / "out.json"
    reply = rankscope_cli("export", traces, "-o", path, "--ranks", "0,2-9", "--steps", "1-2")
    assert (reply.status, reply.stdout) == (0, "")
    assert f"events to {path}" in reply.stderr
    assert drawn_steps(path) == [(rank, f"step {step}") for rank in (0, 2) for step in (1, 2)]
    assert query(path, "select count(*) from flow") == [[(2 * 2 * 3 + 2,)]]


def test_a_window_selects(traces, tmp_path):
    window = nanoseconds(4010), nanoseconds(4100)
    export(rankscope.load(traces), tmp_path / "out.json", ranks=[1], window=window)
    assert drawn_steps(tmp_path / "out.json") == [(1, "step 2")]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["-o", "out.txt"], "end the name in .pftrace"),
        (["-o", "absent/out.json"], "the folder absent does not exist"),
        (["-o", "traces/0.json"], "exists and is not an earlier export"),
        (["-o", "out.json", "--ranks", "7"], "none of those ranks; it has ranks 0-2"),
        (["-o", "out.json", "--steps", "70-80"], "none of those steps; it has 0-3"),
        (["-o", "out.json", "--steps", "3-1"], "'3-1' is not a number or a range"),
    ],
)
def test_mistakes_get_a_message_and_change_nothing(traces, monkeypatch, words, message):
    monkeypatch.chdir(traces.parent)
    before = {path: path.read_bytes() for path in traces.parent.rglob("*.*")}
    reply = rankscope_cli("export", "traces", *words)
    assert reply.status == 2
    assert message in reply.stderr
    assert {path: path.read_bytes() for path in traces.parent.rglob("*.*")} == before


def test_a_failed_export_leaves_the_old_file(traces, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(28, "No space left on device")

    path = tmp_path / "out.json"
    export(rankscope.load(traces), path)
    old = path.read_text()
    monkeypatch.setattr(chrome_writer.ChromeWriter, "add_counter", fail)
    with pytest.raises(UsageError, match="cannot be written: No space left"):
        export(rankscope.load(traces), path)
    assert (path.read_text(), set(tmp_path.iterdir())) == (old, {path, traces})


def test_exports_beside_their_input_are_not_read_back(traces):
    for name in ("all.json", "all.json.gz", "all.pftrace"):
        export(rankscope.load(traces), traces / name)
    assert (
        gzip.decompress((traces / "all.json.gz").read_bytes()) == (traces / "all.json").read_bytes()
    )
    assert len(rankscope.load(traces).ranks[0].steps) == 4


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_run_with_no_times(suffix, tmp_path):
    run = Run()
    run.rank(3).ending = Ending(Fate.EXCEPTION, error_type="ValueError")
    export(run, tmp_path / f"log.{suffix}", findings=[Finding("crash", "It broke", culprits=(3,))])
    assert query(tmp_path / f"log.{suffix}", "select rank, name, ts from drawn order by 1, 2") == [
        [(-1, "crash: It broke", 0), (3, "crash: It broke", 0), (3, "raised an exception", 0)]
    ]


def test_an_open_call_at_the_very_end_has_room_to_show(tmp_path):
    run = Run()
    provide(
        run.rank(0), tables.COLLECTIVES, "issued state", (0, State.DONE), (10**6, State.UNFINISHED)
    )
    export(run, tmp_path / "out.json")
    events = json.loads((tmp_path / "out.json").read_text())["traceEvents"]
    assert [event["ts"] for event in events if event["ph"] == "B"] == [1000]
    assert max(event.get("ts", 0) for event in events) == 1050
