"""Collectives in traces line up only where they really are the same."""

import random

import numpy as np
import pytest
from support.kineto_traces import all_reduce, annotation, kernel, launch, nanoseconds, write_trace
from support.samples import shared

import rankscope
from rankscope.core.model.collectives import Op, State, TensorSpec
from rankscope.core.model.tables import UNKNOWN
from rankscope_profiler.readers.timeline.collective_arguments import describe


@pytest.fixture
def load(tmp_path):
    def load(*events_of_rank):
        for rank, events in enumerate(events_of_rank):
            write_trace(tmp_path / f"{rank}.json", events, rank, world_size=len(events_of_rank))
        run = rankscope.load(tmp_path)
        assert not [one for one in rankscope.analyze(run) if one.severity == "error"]
        return run

    return load


def ends(count, seed=0):
    chooser = random.Random(seed)
    return [10_000 * (index + 1) + chooser.randrange(3000) for index in range(count)]


def reductions(times, skew=0, **more):
    return [
        event for end in times for event in all_reduce(end, end + skew - 80, end + skew, **more)
    ]


def matched_ends(run, rank):
    """In microseconds, in the order of the sequence numbers."""
    rows = np.sort(run.ranks[rank].collectives, order="seq")
    comparable = [run.groups[group].comparable_from is not None for group in rows["group"]]
    return ((rows["end"][comparable] - nanoseconds(0)) // 1000).tolist()


def test_windows_that_begin_at_different_calls(load):
    times = ends(8)
    run = load(reductions(times[:6]), reductions(times[2:]))
    assert matched_ends(run, 0) == matched_ends(run, 1) == times[2:6]
    assert len(run.ranks[0].collectives) == 6


def test_a_lost_kernel_shifts_nothing(load):
    times = ends(6)
    kept = times[:2] + times[3:]
    run = load(reductions(times), reductions(kept), reductions(times))
    assert [matched_ends(run, rank) for rank in range(3)] == [kept] * 3


@pytest.mark.parametrize("skew", [700, 10_000, 5_000_000])
def test_clocks_that_differ(load, skew):
    times = ends(6)
    run = load(reductions(times), reductions(times, skew))
    assert matched_ends(run, 0) == [end - skew for end in matched_ends(run, 1)] == times


def test_groups_that_share_a_stream_number_stay_apart(load):
    run = load(*(reductions(ends(9, seed=rank // 2)) for rank in range(4)))
    members = [run.groups[rank.collectives["group"][0]].members for rank in run]
    assert members == [(0, 1), (0, 1), (2, 3), (2, 3)]


def test_groups_that_share_a_lane_are_told_apart(load):
    def events(rank):
        # Once in a while the two small groups happen to work at the same moment.
        own = [end + 4000 + (500 * (rank // 2) if at % 4 else 0) for at, end in enumerate(ends(8))]
        return reductions(ends(8)) + reductions(own, elements=5)

    run = load(*map(events, range(4)))
    for rank in run:
        groups = [run.groups[group] for group in rank.collectives["group"]]
        small = (0, 1) if rank.number < 2 else (2, 3)
        assert [group.members for group in groups] == [(0, 1, 2, 3), small] * 8
        assert {group.comparable_from for group in groups} == {0}


def test_different_sizes_are_not_the_same_call(load):
    run = load(reductions(ends(4), elements=8), reductions(ends(4), elements=9))
    assert matched_ends(run, 0) == matched_ends(run, 1) == []


def test_stated_groups_and_numbers_are_used(load):
    def numbered(numbers, skew):
        group = {"Process_Group_Name": "3", "Process_Group_Ranks": "[0, 1, ..., 39]"}
        group |= {"Global_rank_start": 0, "Global_rank_stride": 1, "Group_size": 40}
        sizes = {"Collective_name": "allreduce", "In_msg_nelems": 8, "Out_msg_nelems": 8}
        more = {"dtype": "BFloat16", **group, **sizes}
        return [one for n in numbers for one in reductions([n * 1000], skew, Seq=n, **more)]

    run = load(numbered([5, 6, 7], 0), numbered([6, 7, 8], -1000))
    assert (matched_ends(run, 0), matched_ends(run, 1)) == ([6000, 7000], [5000, 6000])
    row = run.ranks[0].collectives[1]
    assert run.groups[row["group"]].members == tuple(range(40))
    assert run.calls[row["call"]].inputs == (TensorSpec("bfloat16", (8,)),)


def test_the_kernel_gives_the_times_and_a_call_without_one_is_not_hung(load):
    events = [
        annotation("nccl:all_to_all", 10, 8),
        annotation("nccl:all_to_all", 90, 8),
        launch(1, 12),
        kernel("ncclKernel_SendRecv_RING_SIMPLE_Sum_int8_t(ncclDevComm*)", 1, 40, 30),
        kernel("nccl:all_to_all", 0, 39, 32, category="gpu_user_annotation"),
    ]
    (rank,) = load(events)
    assert rank.collectives[["op", "issued", "start", "end", "state"]].tolist() == [
        (Op.ALL_TO_ALL, nanoseconds(10), nanoseconds(40), nanoseconds(70), State.DONE),
        (Op.ALL_TO_ALL, nanoseconds(90), UNKNOWN, UNKNOWN, State.ISSUED),
    ]
    assert rank.device_events["collective"].tolist() == [UNKNOWN, 0]


def test_gloo_lines_up_by_its_ranges(load):
    def ranges(wait):
        return [annotation("gloo:all_reduce", end - wait, wait, tid=7) for end in ends(3)]

    run = load(ranges(900), ranges(30))
    assert matched_ends(run, 0) == matched_ends(run, 1) == ends(3)


def test_the_last_rank_to_start_each_kernel_of_dlrm():
    run = rankscope.load(shared("data/kineto/v100_dlrm_8ranks"))
    starts = np.array([np.sort(rank.collectives, order="seq")["start"] for rank in run])
    assert starts.argmax(axis=0).tolist() == [7, 7, 7, 7, 7, 5, 5, 4]
    (group,) = {run.groups[one] for rank in run for one in rank.collectives["group"]}
    assert (group.members, group.comparable_from) == (tuple(range(8)), 0)


def test_the_peer_in_the_arguments_is_a_global_rank():
    group = '"Process Group Name": "3", "Process Group Ranks": "[1, 5]"'
    assert (
        describe("", "", [f'{{"Collective name": "recv", "Src Rank": 1, {group}}}'], {}).peer == 1
    )
    assert (
        describe("", "", [f'{{"Collective name": "send", "Dst Rank": 5, {group}}}'], {}).peer == 5
    )
    assert describe("nccl:send 0->1", "", [f"{{{group}}}"], {}).peer == 5
