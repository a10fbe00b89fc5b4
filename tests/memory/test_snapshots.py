import gzip
import json
import pickle
import random

import pytest
from support.memory_snapshots import MIB, Allocator, load_and_check, random_program, write_damaged
from support.samples import shared

import rankscope
from rankscope.core.errors import InputError
from rankscope.core.model.frames import user_frame
from rankscope_sanitizer.memory.states import DeviceSnapshot


def by_line(state):
    return {one.stack and user_frame(one.stack).line: one.bytes for one in state.holders}


def using(size, device=0):
    allocator = Allocator(device)
    allocator.allocate(size, 1)
    return allocator


def test_public_snapshots_give_their_known_figures():
    cases = [one for one in json.loads(shared("data/cases.json").read_text()) if "memory" in one]
    assert cases
    for case in cases:
        rank = rankscope.load(shared(f"data/{case['path']}")).ranks[0]
        last = rank.memory[-1]
        figures = {"reserved_bytes": last["reserved"], "allocated_bytes": last["allocated"]}
        assert figures == case["memory"]
        (device,) = rank.facts.of(DeviceSnapshot)
        assert sum(one.bytes for one in device.peak.holders) == rank.memory["allocated"].max()
        assert any(user_frame(one.stack).is_user_code for one in device.peak.holders if one.stack)


@pytest.mark.parametrize("seed", range(25))
def test_the_history_is_right_wherever_recording_began(tmp_path, seed):
    chooser = random.Random(seed)
    allocator, levels = random_program(chooser)
    del allocator.events[: chooser.randrange(len(allocator.events) - 5)]
    while allocator.events[0]["action"] == "free_completed":
        del allocator.events[0]
    rows = rankscope.load(allocator.write(tmp_path / "snapshot.pickle")).ranks[0].memory
    calls = [one for one in allocator.events if one["action"] in ("alloc", "free_requested")]
    level_at = dict(rows[["time", "allocated"]].tolist())
    assert [level_at[call["time_us"] * 1000] for call in calls] == levels[-len(calls) :]
    assert rows[-1][["reserved", "device"]].tolist() == (allocator.reserved, allocator.device)


def test_the_peak_names_blocks_that_were_freed_since(tmp_path):
    allocator = using(2 * MIB)
    allocator.free(allocator.allocate(8 * MIB, 20))
    allocator.allocate(MIB, 30)
    rank = rankscope.load(allocator.write(tmp_path / "s")).ranks[0]
    (device,) = rank.facts.of(DeviceSnapshot)
    assert by_line(device.peak) == {1: 2 * MIB, 20: 8 * MIB}
    assert by_line(device.end) == {1: 2 * MIB, 30: MIB}
    assert (device.peak.reserved, device.end.largest_free) == (10 * MIB, 8 * MIB)


def test_two_devices_a_bare_list_and_gzip(tmp_path):
    segments = using(MIB).snapshot()["segments"] + using(2 * MIB, 1).snapshot()["segments"]
    (tmp_path / "s.gz").write_bytes(gzip.compress(pickle.dumps(segments)))
    rows = rankscope.load(tmp_path / "s.gz").ranks[0].memory
    assert rows[["device", "allocated"]].tolist() == [(0, MIB), (1, 2 * MIB)]


@pytest.mark.parametrize(
    ("devices", "sizes"),
    [
        ({"node7_rank3.pickle": 0, "node7_rank12.pickle": 0}, {3: 1, 12: 2}),
        ({"rank4/memory.pickle": 0, "rank5/memory.pickle": 1}, {4: 1, 5: 2}),
        ({"memory_0_step50.pickle": 0, "memory_1_step50.pickle": 0}, {0: 1, 1: 2}),
        ({"8.pickle": 0, "9.pickle": 1}, {8: 1, 9: 2}),
        ({"pid4121.pickle": 0, "pid4127.pickle": 3}, {0: 1, 3: 2}),
        ({"step_900.pickle": 0, "step_1000.pickle": 0}, {0: 2}),
    ],
)
def test_ranks_come_from_names_and_devices(tmp_path, devices, sizes):
    for size, (name, device) in enumerate(devices.items(), 1):
        using(size * MIB, device).write(tmp_path / name)
    run = rankscope.load(tmp_path)
    assert {rank.number: rank.memory["allocated"][-1] // MIB for rank in run} == sizes
    assert len(run.gaps) == len(devices) - len(sizes)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"segments": [], "device_traces": [[]]}, "is empty"),
        ({"segments": [{"total_size": "big"}], "device_traces": []}, "no valid total_size"),
        ({"segments": [], "device_traces": [], "hook": print}, "print"),
        ({"segments": [], "device_traces": [[{}] * 900] * 900}, "repeats its lists"),
    ],
)
def test_a_bad_snapshot_is_refused_alone_and_left_out_among_others(tmp_path, content, cause):
    (tmp_path / "bad.pickle").write_bytes(pickle.dumps(content))
    with pytest.raises(InputError, match=f"bad.pickle: .*{cause}"):
        rankscope.load(tmp_path / "bad.pickle")
    using(MIB).write(tmp_path / "good.pickle")
    assert ["bad.pickle" in gap.text for gap in rankscope.load(tmp_path).gaps] == [True]


def test_damaged_snapshots_are_read_or_refused(tmp_path):
    outcomes = set()
    for seed in range(150):
        write_damaged(tmp_path / "snapshot.pickle", random.Random(seed))
        outcomes.add(load_and_check(tmp_path / "snapshot.pickle"))
    assert outcomes == {True, False}


def test_a_trace_without_times_gives_its_peak(tmp_path):
    allocator = using(MIB)
    allocator.free(allocator.allocate(8 * MIB, 20))
    snapshot = allocator.snapshot()
    for event in snapshot["device_traces"][0]:
        del event["time_us"]
    (tmp_path / "s").write_bytes(pickle.dumps(snapshot))
    assert rankscope.load(tmp_path / "s").ranks[0].memory["allocated"].tolist() == [9 * MIB, MIB]
