"""Asks Perfetto's own trace processor what an exported trace holds, and compares it to the run."""

import shutil
from collections import Counter

import numpy as np

from rankscope.core.model.collectives import OPEN_STATES, POINT_TO_POINT, Op
from rankscope.core.model.tables import UNKNOWN, DeviceKind, SpanKind
from rankscope.core.timing.alignment import alignment
from rankscope_profiler.export.drawing import FIRST_PID, time_bounds
from rankscope_profiler.export.model import valid_text
from rankscope_profiler.export.selection import Selection
from support.perfetto_sql import run_statements
from support.samples import skip_outside_ci

FORMATS = ("pftrace", "json")
ERRORS = """select name, value from stats where value > 0
  and (severity in ('error', 'data_loss') or name glob '*flow_*' or name glob '*misplaced*')"""
_SLICES = f"""
create perfetto table drawn as
select slice.id, ts, dur, depth, slice.name, category, slice.arg_set_id,
  pid - {FIRST_PID} as rank, coalesce(thread.name, process_track.name) as track
from slice
left join process_track on process_track.id = track_id
left join thread_track on thread_track.id = track_id
left join thread using (utid)
join process on process.upid = coalesce(thread.upid, process_track.upid)
"""
_PRIME = 1_000_003  # keeps sums of times and of products within 64 bits


def query(path, *statements):
    """The rows of each statement, as tuples. The table `drawn` has each slice's rank and track."""
    if not shutil.which("node"):
        skip_outside_ci("the trace processor needs Node.js")
    _, errors, *results = run_statements(path, [_SLICES, ERRORS, *statements])
    assert errors == []
    return [[tuple(row.values()) for row in rows] for rows in results]


def assert_same_as_run(path, run):
    slices, launches, links, counters = query(
        path,
        f"""select rank, category, name, count(*), sum(dur),
              sum(ts % {_PRIME} * (abs(dur) % {_PRIME} + 1))
            from drawn where category not in ('sample', 'finding', 'process') group by 1, 2, 3""",
        """select a.rank, count(*), sum(b.ts - a.ts) from flow
           join drawn a on a.id = slice_out join drawn b on b.id = slice_in
           where a.category = 'runtime' and a.rank = b.rank group by 1""",
        """select count(*), total(a.rank = b.rank or b.ts < a.ts) from flow
           join drawn a on a.id = slice_out join drawn b on b.id = slice_in
           where a.category != 'runtime'""",
        f"""select pid - {FIRST_PID}, count(*), sum(cast(value as int)), sum(ts % {_PRIME})
            from counter join process_counter_track t on t.id = track_id
            join process using (upid) group by 1""",
    )
    origin = time_bounds(Selection(run, None, None, None)).first
    assert {row[:3]: row[3:] for row in slices} == _slice_sums(run, origin)
    assert launches == list(_launch_sums(run))
    assert links == [(_link_count(run), 0)]
    assert counters == list(_counter_sums(run, origin))


def _intervals(run, rank):
    yield from _named(run, rank.spans, SpanKind)
    yield from _named(run, rank.operators, SpanKind)
    yield from _named(run, rank.device_events, DeviceKind)
    for step, start, end in rank.steps[["step", "start", "end"]].tolist():
        yield "step", f"step {step}", start, end
    for op, state, issued, start, end in rank.collectives[
        ["op", "state", "issued", "start", "end"]
    ].tolist():
        start = issued if start == UNKNOWN else start
        end = start if end == UNKNOWN and state not in OPEN_STATES else end
        yield "collective", Op(op).label.removeprefix("a "), start, end


def _named(run, rows, kinds):
    categories = {kind.value: kind.name.lower() for kind in kinds}
    names = {name: valid_text(run.strings[name]) for name in np.unique(rows["name"]).tolist()}
    for kind, name, start, end in rows[["kind", "name", "start", "end"]].tolist():
        yield categories[kind], names[name], start, end


def _slice_sums(run, origin):
    sums = {}
    for rank in run:
        intervals = [interval for interval in _intervals(run, rank) if interval[2] != UNKNOWN]
        times = alignment(run)[rank.number].to_common([row[2:] for row in intervals]).tolist()
        for (category, name, *_), (start, end) in zip(intervals, times, strict=True):
            length = -1 if end == UNKNOWN else end - start
            count, total, mixed = sums.get((rank.number, category, name), (0, 0, 0))
            mixed += (start - origin) % _PRIME * (abs(length) % _PRIME + 1)
            sums[rank.number, category, name] = count + 1, total + length, mixed
    return sums


def _launch_sums(run):
    for rank in run:
        events, aligned = rank.device_events, alignment(run)[rank.number].to_common
        work = events[(events["launch"] != UNKNOWN) & (events["kind"] < DeviceKind.SYNC)]
        if len(work):
            delays = aligned(work["start"]) - aligned(rank.operators["start"][work["launch"]])
            yield rank.number, len(work), int(delays.sum())


def _link_count(run):
    ranks_in = Counter()
    for rank in run:
        for group, seq, op, peer, tag in rank.collectives[
            ["group", "seq", "op", "peer", "tag"]
        ].tolist():
            first = run.groups[group].comparable_from
            ends = (rank.number, peer) if op == Op.SEND else (peer, rank.number)
            if first is not None and seq > first:
                ranks_in[group, seq, (ends, tag) if op in POINT_TO_POINT else None] += 1
    return sum(ranks_in.values()) - len(ranks_in)


def _counter_sums(run, origin):
    for rank in run:
        memory = rank.memory[rank.memory["time"] != UNKNOWN]
        values = np.concatenate([memory["allocated"], memory["reserved"]])
        times = np.tile(alignment(run)[rank.number].to_common(memory["time"]) - origin, 2)
        if (known := values != UNKNOWN).any():
            yield rank.number, known.sum(), values[known].sum(), (times[known] % _PRIME).sum()
