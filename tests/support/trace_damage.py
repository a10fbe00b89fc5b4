"""Random damage to traces and exports, and what must hold for whatever is read from them."""

import contextlib
import copy
import gzip
import sqlite3

import numpy as np

import rankscope
from rankscope.core.errors import InputError
from support import kineto_traces, nsight_exports

ODD_VALUES = (
    *(None, True, 0, -1, 1, 7, 0.5, 2**31, 2**32 - 1, 2**62, 2**63 - 1, -(2**63), 4.6e15, -4.6e15),
    *(1e308, float("nan"), float("inf"), "", "7", "[0, 1]", "[", "\x1b[2J\udcff", "stream 9"),
    *([], [[]], [[-1], "x"], {}, {"rank": []}, "nccl:send 0->1", "gloo:barrier", "ProfilerStep#1"),
    *("record_param_comms", "c10d::barrier", "kernel", "python_function", "ncclKernel", "X"),
)
_SPLINTERS = (b'"', b"\\", b"{", b"}", b"[", b"]", b",", b":", b"\0", b"\xff", b"\\ud800", b"e99")
_GROUP = {
    "Collective_name": "allreduce",
    "Process_Group_Name": "0",
    "Process_Group_Ranks": "[0, 1]",
}
_SIZES = {"In_msg_nelems": 8, "Out_msg_nelems": 8, "dtype": "Float", "Seq": 9, "Dst_Rank": 1}


def seed_events():
    return [
        *kineto_traces.training_step(),
        *kineto_traces.all_reduce(9, 800, 900, stream=21, **_GROUP, **_SIZES),
        kineto_traces.operator("c10d::allreduce_", 902, 2, Call_stack="a.py(1): f;b.py(2): g"),
        kineto_traces.annotation("gloo:all_reduce", 905, 20, tid=102),
    ]


def damaged_bytes(data, chooser):
    data = bytearray(data)
    for _ in range(chooser.randint(1, 6)):
        at = chooser.randrange(len(data) + 1)
        new = chooser.choice((chooser.choice(_SPLINTERS), chooser.randbytes(1), b""))
        data[at : at + chooser.choice((0, len(new), len(new), 9))] = new
    return bytes(data[: chooser.randrange(len(data))] if chooser.random() < 0.2 else data)


def write_damaged_traces(folder, chooser):
    for rank in range(chooser.randint(1, 3)):
        events = [event for event in seed_events() if chooser.random() < 0.9]
        group = {"pg_name": "0", "ranks": [0, 1, 2]}
        metadata = {"distributedInfo": {"rank": rank, "world_size": 3, "pg_config": [group]}}
        metadata |= {"baseTimeNanoseconds": kineto_traces.BASE, "host_name": "a"}
        targets = [*events, *(event["args"] for event in events if event["args"])]
        targets += [metadata, metadata["distributedInfo"], group] * 2
        for target in chooser.choices(targets, k=chooser.randint(0, 12)):
            target[chooser.choice(list(target))] = copy.deepcopy(chooser.choice(ODD_VALUES))
        data = kineto_traces.trace_text(events, **metadata).encode()
        if chooser.random() < 0.2:
            data = gzip.compress(data, mtime=0)
        if chooser.random() < 0.4:
            data = damaged_bytes(data, chooser)
        (folder / f"{rank}.json").write_bytes(data)


def write_damaged_export(folder, chooser):
    storable = [value for value in ODD_VALUES if not isinstance(value, list | dict)]
    storable = [ascii(value) if value == "\x1b[2J\udcff" else value for value in storable]
    table_sets = [nsight_exports.process_tables(50 + device, device) for device in range(2)]
    rows = [row for tables in table_sets for table in tables.values() for row in table]
    for row in chooser.choices(rows, k=chooser.randint(0, 12)):
        row[chooser.choice(list(row))] = chooser.choice([*storable, b"\xff"])
    origin = chooser.choice((nsight_exports.ORIGIN, chooser.choice(storable)))
    path = nsight_exports.write_export(folder / "report.sqlite", *table_sets, origin=origin)
    with contextlib.closing(sqlite3.connect(path)) as database:
        for table in (*table_sets[0], "StringIds"):
            if chooser.random() < 0.15:
                database.execute(f"DROP TABLE {table}")
    if chooser.random() < 0.4:
        path.write_bytes(damaged_bytes(path.read_bytes(), chooser))


def load_and_check(folder):
    """The run, or None if the input was refused with a message."""
    try:
        run = rankscope.load(folder)
    except InputError:
        return None
    for rank in run:
        events, collectives = rank.device_events, rank.collectives
        for rows in (rank.spans, rank.operators, events):
            assert np.all((rows["name"] >= 0) & (rows["name"] < len(run.strings)))
        sound = events[events["flags"] == 0]
        assert np.all(sound["end"] >= sound["start"])
        assert np.all(events["launch"] < len(rank.operators))
        assert np.all(events["collective"] < len(collectives))
        assert np.all(collectives["group"] > 0)
        assert len(np.unique(collectives[["group", "seq"]])) == len(collectives)
        assert not rank.progress
    return run
