"""The shipped CUPTI client against a stand-in that plays each hazard of the real library."""

import gzip
import json
import random
from collections import Counter
from decimal import Decimal

import numpy as np
import pytest
from support.gpu_standins import (
    NEVER_NS,
    SOURCES,
    WHEELS,
    build,
    cuda_flags,
    cupti_library,
    driver_library,
    wait_until,
)
from support.samples import shared

from rankscope.core.model.collectives import CollectiveFlag, Op, State
from rankscope.core.model.tables import UNKNOWN, DeviceKind, SpanKind, TimeFlag
from rankscope_profiler.summary.overview import as_json, summarize

MILLISECOND = 10**6


@pytest.fixture
def traced(host):
    return start(host)


def start(host, detail="always", **limits):
    host.record(detail)
    host.load_cupti()
    assert host.attach(**limits) == 1
    return host


def finish(host):
    host("detach")
    run = host.load()
    return run, run.ranks[0].device_events


def names(run, rows):
    return [run.strings[name] for name in rows["name"]]


def gaps(run):
    return " | ".join(gap.text for gap in run.gaps)


@pytest.mark.parametrize("major", WHEELS)
def test_our_declarations_agree_with_the_real_headers(major):
    build(f"abi{major}", [SOURCES / "cupti_abi_check.cpp"], "-fsyntax-only", *cuda_flags(major))


def commands_for(trace):
    """In random order. The profiler that wrote it knew cudaLaunchKernelExC only as INVALID."""
    with gzip.open(trace) as file:
        events = json.load(file, parse_float=Decimal)["traceEvents"]
    forms = {
        "kernel": "kernel {} 0 {name}",
        "gpu_memcpy": "copy {} 8 8 3 3",
        "gpu_memset": "memset {} 8",
        "cuda_runtime": "call {} {call}",
        "cuda_driver": "call {} {call}",
    }
    events = [one for one in events if one.get("cat") in forms]
    origin = min(event["ts"] for event in events)
    random.Random(0).shuffle(events)
    for event in events:
        begins, arguments = int((event["ts"] - origin) * 1000), event["args"]
        ends = begins + int(event["dur"] * 1000)
        yield forms[event["cat"]].format(
            f"{begins} {ends} {arguments['correlation']} {arguments.get('stream', 0)}",
            name=json.dumps(event["name"]),
            call=event["name"].replace("INVALID", "cudaLaunchKernelExC").partition("_")[0],
        )


@pytest.mark.parametrize("trace", ["a100_ddp_nccl_metadata", "a100_cuda_graphs_nccl"])
def test_a_replayed_trace_gives_its_counts_and_durations(traced, trace):
    path = f"kineto/{trace}.json.gz"
    cases = json.loads(shared("data/cases.json").read_text())
    expected = next(case["gpu"] for case in cases if case["path"] == path)
    # Beyond the last anchor the clocks run alike, so durations come out to the nanosecond.
    traced("cupti origin", 3600 * 10**9)
    traced.play(commands_for(shared(f"data/{path}")))
    run, _ = finish(traced)
    summary = as_json(summarize(run))["ranks"][0]["gpu"]
    assert {key: summary[key] for key in expected} == expected
    assert gaps(run) == ""


def test_every_kind_of_record_is_decoded(traced):
    for command in (
        f"origin {MILLISECOND}",
        "call 0 50 1 0 cuLaunchKernel",
        'kernel 100 200 1 7 0 "_ZN2at6native4fillIfEEvPT_"',
        "call 200 250 2 0 cudaGraphLaunch",
        'kernel 300 400 2 7 65536 "f"',
        "copy 400 500 3 9 4096 1 2 3",
        "peer_copy 500 600 4 9 512 10 3 3",
        "memset 600 700 5 7 64",
        "call 700 900 6 0 cudaStreamSynchronize",
        "sync 710 890 6 9",
        "call 900 910 7 0 cudaGetDevice",
        "call 910 920 8 0 cudaDriverGetVersion",
    ):
        traced("cupti", command)
    run, events = finish(traced)
    assert names(run, events) == [
        "void at::native::fill<float>(float*)",
        "f",
        "Memcpy HtoD (Pinned -> Device)",
        "Memcpy PtoP (Device -> Device)",
        "Memset (Device)",
        "Stream Sync",
    ]
    assert events[["kind", "stream", "bytes", "graph", "launch"]].tolist() == [
        (DeviceKind.KERNEL, 7, 0, 0, 0),
        (DeviceKind.KERNEL, 7, 0, 1, 1),
        (DeviceKind.COPY, 9, 4096, 0, UNKNOWN),
        (DeviceKind.COPY, 9, 512, 0, UNKNOWN),
        (DeviceKind.MEMSET, 7, 64, 0, UNKNOWN),
        (DeviceKind.SYNC, 9, 0, 0, 2),
    ]
    calls = run.ranks[0].operators
    assert names(run, calls) == ["cuLaunchKernel", "cudaGraphLaunch", "cudaStreamSynchronize"]
    assert set(calls["kind"]) == {SpanKind.RUNTIME}


def test_only_detailed_steps_are_traced(host):
    start(host, "sampled")
    for step in range(1, 60):
        host("cupti launch work")
        host("step", step)
    wait_until(lambda: host("cupti enabled_kinds") == 0)
    run, events = finish(host)
    assert events["step"].tolist() == [0, 1, 2, 3, 6, 11, 18, 27, 38, 51]
    assert gaps(run) == ""


def test_records_reach_the_dump_unasked_and_survive_a_kill(traced):
    traced("cupti launch work")
    wait_until(lambda: len(traced.load().ranks[0].device_events))
    traced.kill()
    run = traced.load()
    assert names(run, run.ranks[0].device_events) == ["work"]


def test_a_hung_kernel_withholds_its_neighbours_until_one_forced_flush(host):
    start(host, stall_ns=300 * MILLISECOND)
    host("cupti launch_endless spinning")
    host("cupti launch finished 9")
    wait_until(lambda: len(host.load().ranks[0].device_events) == 2)
    run = host.load()
    events = run.ranks[0].device_events
    assert names(run, events) == ["spinning", "finished"]
    assert events["flags"].tolist() == [TimeFlag.UNTIMED, 0]
    assert events["end"][0] == UNKNOWN
    assert host("cupti forced_flushes") == 1


def test_nothing_is_forced_while_the_job_makes_progress(traced):
    traced("cupti launch_endless long")
    traced("cupti new_buffer")
    traced("cupti launch short")
    wait_until(lambda: traced("cupti held_buffers") == 1)
    assert traced("cupti forced_flushes") == 0
    run, events = finish(traced)
    assert names(run, events) == ["long", "short"]


def test_bad_times_are_flagged_and_leftovers_dropped(traced):
    for command in (
        f"origin {MILLISECOND}",
        f'kernel {-(10**12)} {-(10**12) + 5} 1 7 0 "leftover"',
        "call 1000 1100 2 0 cudaLaunchKernel",
        'kernel - - 2 7 0 "untimed"',
        'kernel 3000 2000 3 7 0 "backwards"',
        "call 5000 5100 4 0 cudaLaunchKernel",
        'kernel 4000 4500 4 7 0 "early"',
    ):
        traced("cupti", command)
    run, events = finish(traced)
    assert dict(zip(names(run, events), events["flags"] & 7, strict=True)) == {
        "untimed": TimeFlag.UNTIMED,
        "backwards": TimeFlag.ENDS_BEFORE_START,
        "early": TimeFlag.BEFORE_LAUNCH,
    }
    assert "dropped 1 GPU event from before the recording" in gaps(run)


def test_drops_are_added_up(traced):
    for count in (1200, 34):
        traced("cupti drop", count)
        traced("cupti launch work")
        traced("cupti deliver")
    assert gaps(finish(traced)[0]) == "CUPTI dropped 1,234 GPU records"


def test_cupti_gets_a_buffer_even_when_it_holds_all_of_them(traced):
    for _ in range(66):
        traced("cupti new_buffer")
        traced("cupti launch_endless spinning")
    run, events = finish(traced)
    assert len(events) == 64
    assert "2 buffers of GPU records had to be discarded" in gaps(run)


def test_tracing_stops_once_cupti_times_nothing(traced):
    traced.play(['kernel - - 1 7 0 "untimed"'] * 10_000)
    wait_until(lambda: traced("cupti enabled_kinds") == 0)
    assert "no longer timed" in gaps(finish(traced)[0])


@pytest.mark.parametrize(
    "clock", [(-3600 * 10**9, 1), (3600 * 10**9, 1), (0, 2.5)], ids=["back", "forth", "cycles"]
)
def test_times_stay_right_when_another_profiler_changes_the_clock(traced, clock):
    for turn in range(2):
        traced("now")
        traced("cupti launch work")
        traced("now")
        if turn == 0:
            traced("detach")
            traced("cupti clock", *clock)
            traced.attach()
    wait_until(lambda: traced("cupti held_buffers") == 0)
    run, events = finish(traced)
    marks = run.ranks[0].spans["start"]
    assert np.all((marks[0::2] < events["start"]) & (events["end"] < marks[1::2]))
    assert (events["end"] - events["start"]).tolist() == pytest.approx([10_000] * 2, rel=0.01)


def test_we_stay_off_while_another_tool_is_subscribed(host):
    host.record()
    host.load_cupti()
    host("cupti subscriber 1")
    assert host.attach() == 0
    assert host("cupti enabled_kinds") == 0


def test_cupti_is_left_as_it_was_found(traced):
    assert traced("cupti subscribed") == 0
    assert traced("cupti enabled_kinds") == 7
    traced("detach")
    assert (traced("cupti enabled_kinds"), traced("cupti thread_ids")) == (0, 0)


def test_another_clients_buffer_is_ignored(traced):
    traced("cupti foreign_buffer")
    assert len(finish(traced)[1]) == 0


def test_a_silent_takeover_is_reported(traced):
    traced("cupti launch ours")
    traced("detach")
    traced.attach()
    traced("cupti take_over")
    for step in range(1, 4):
        traced("step", step)
    assert "another profiler has taken it over" in gaps(finish(traced)[0])


def test_a_buffer_lost_to_a_takeover_is_reported(traced):
    traced("cupti launch_endless ours")
    traced("cupti take_over")
    assert "never returned 1 buffer" in gaps(finish(traced)[0])


def test_a_kind_that_cannot_be_enabled_turns_tracing_off(host):
    host.record()
    host.load_cupti()
    host("cupti refuse")
    host.attach()
    wait_until(lambda: host("cupti enabled_kinds") == 0)
    assert "CUPTI's error 14" in gaps(finish(host)[0])


def wedge(host):
    host("cupti wedge 1")
    wait_until(lambda: host("cupti wedged_calls"))


def test_a_wedged_driver_does_not_hold_up_the_job(host):
    start(host, "sampled", patience_ns=50 * MILLISECOND)
    wait_until(lambda: host("cupti enabled_kinds"))
    wedge(host)
    for step in range(1, 120):
        host("step", step)
    assert host("detach") == 0
    host("cupti wedge 0")
    wait_until(lambda: host("cupti enabled_kinds") == host("cupti thread_ids") == 0)


def test_a_hand_over_is_awaited_even_after_a_switch_that_was_not(host):
    start(host, "sampled")
    wedge(host)
    for step in range(1, 5):
        host("step", step)
    host("cupti unwedge_after 100")
    assert host("detach") == 1
    assert host("cupti enabled_kinds") == 0


def test_a_thread_that_wakes_up_late_leaves_the_next_profiler_alone(host):
    start(host, patience_ns=50 * MILLISECOND)
    wait_until(lambda: host("cupti enabled_kinds") == 7)
    wedge(host)
    assert host("detach") == 0
    host("abandon_cupti")
    host("cupti wedge 0")
    wait_until(lambda: host("detach") == 1)
    assert host("cupti enabled_kinds") == 7
    assert host.attach() == "CUPTI has stopped answering"


def test_a_window_keeps_the_ends_of_kernels_that_run_when_it_closes(host):
    start(host, "sampled")
    for step in range(1, 4):
        host("step", step)
    host("cupti launch_endless slow")
    host("step 4")
    wait_until(lambda: host("cupti enabled_kinds") <= 4)
    host("cupti launch of_the_next_step")
    host("cupti end_kernels")
    host("step 5")
    wait_until(lambda: host("cupti enabled_kinds") == 0)
    host("step 6")
    run, events = finish(host)
    assert (names(run, events), gaps(run)) == (["slow"], "")
    assert events["end"][0] < run.ranks[0].steps["end"][4]


def test_a_window_ends_though_the_gpu_is_never_idle(host):
    start(host, "sampled")
    for step in range(1, 4):
        host("step", step)
    host("cupti launch_endless traced")
    host("step 4")
    wait_until(lambda: host("cupti enabled_kinds") <= 4)
    flushes = host("cupti flushes")
    wait_until(lambda: host("cupti flushes") >= flushes + 2)  # it has chosen what to wait for
    host("cupti new_buffer")
    host("cupti launch_endless of_the_next_step")
    host("cupti end_oldest_kernels")
    wait_until(lambda: host("cupti enabled_kinds") == 0)
    host("cupti end_kernels")
    host("step 6")
    run, events = finish(host)
    assert (names(run, events), gaps(run)) == (["traced"], "")


def test_the_end_of_a_recording_lets_running_kernels_finish(host):
    start(host, drain_ns=NEVER_NS)
    wedge(host)
    host("cupti launch_endless slow")
    host("cupti end_kernels_at_flush 3")
    host("cupti unwedge_after 50")
    run, events = finish(host)
    assert (names(run, events), gaps(run)) == (["slow"], "")


@pytest.mark.parametrize("limit", ["time", "records"])
def test_a_step_that_never_ends_is_not_traced_for_ever(host, limit):
    start(host, "sampled", window_ns=1 if limit == "time" else NEVER_NS)
    host("cupti replay", 1 if limit == "time" else 1 << 16)
    wait_until(lambda: host("cupti enabled_kinds") == 0)
    assert "step 0 was too long to trace" in gaps(host.load())
    host("step 1")
    wait_until(lambda: host("cupti enabled_kinds") == 7)


def test_the_last_records_are_fetched_when_the_watchdog_ends_the_process(traced):
    traced("cupti launch_endless faulty")
    traced.terminate()
    run = traced.load()
    assert names(run, run.ranks[0].device_events) == ["faulty"]


def test_a_forked_child_keeps_off_cupti_and_off_the_dump(traced, tmp_path):
    traced("cupti launch before")
    assert traced("fork", tmp_path / "child") == 0
    traced("cupti launch after")
    run, events = finish(traced)
    assert (names(run, events), run.ranks[0].process.step) == (["before", "after"], 0)


def test_what_is_missing_is_named(host):
    host.record()
    assert host.attach() == "NVIDIA's driver is not loaded"
    host("load", driver_library())
    assert "has not loaded the CUPTI" in host.attach()
    host("load", cupti_library(host.major, host.sanitizer))
    host("cupti version 140000")
    assert "version 140000" in host.attach()


def test_threads_launch_while_buffers_are_delivered(traced):
    traced("race_kernels 1000")
    run, events = finish(traced)
    assert Counter(names(run, events)) == {"busy": 1960}
    assert len(set(run.ranks[0].operators["thread"][events["launch"]])) == 2


def test_an_nccl_kernel_gives_its_collective_a_start_and_an_end(traced):
    for _ in range(2):
        traced("begin", Op.ALL_REDUCE.value, -1, CollectiveFlag.ON_DEVICE.value)
        traced("cupti launch ncclDevKernel_AllReduce")
        traced("cupti launch elementwise")
    traced("begin", Op.ALL_REDUCE.value, -1, CollectiveFlag.ON_DEVICE.value)
    traced("cupti launch_endless ncclDevKernel_AllReduce")
    run, events = finish(traced)
    collectives = run.ranks[0].collectives
    assert events["collective"].tolist() == [0, UNKNOWN, 1, UNKNOWN, 2]
    assert collectives["end"].tolist() == [*events["end"][[0, 2]], UNKNOWN]
    assert collectives["state"].tolist() == [State.DONE, State.DONE, State.ISSUED]
