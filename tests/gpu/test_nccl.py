"""The shipped plugin and the reader of torch's counters, driven as NCCL and torch drive them."""

import json

import pytest
from support.gpu_standins import wait_until

from rankscope.core.model.collectives import CollectiveFlag, Op, Progress, State
from rankscope.core.model.tables import UNKNOWN

ISSUED, UNFINISHED, QUEUED, STARTED, DONE = list(State)[:5]
GROUP = 1


def begin(host, op=Op.ALL_REDUCE, peer=-1, flags=0):
    return host("begin", op.value, peer, CollectiveFlag.ON_DEVICE.value | flags)


def states(host):
    return host.load().ranks[0].collectives["state"].tolist()


@pytest.fixture
def plugin(host):
    host.record()
    host("plugin 1")
    host("communicator")
    return host


def all_reduce(host, channels=2, flags=0):
    begin(host, flags=flags)
    task = host("collective", channels)
    host("end")
    return task


def run_channels(host, task, count=2):
    for channel in [host("start", task) for _ in range(count)]:
        host("stop", channel)


def test_a_hang_with_the_host_far_ahead(plugin):
    tasks = [all_reduce(plugin) for _ in range(40)]
    run_channels(plugin, tasks[0])
    plugin("start", tasks[1])
    plugin.kill()
    rows = plugin.load().ranks[0].collectives
    assert rows["state"].tolist() == [DONE, STARTED, *[QUEUED] * 38]
    assert rows["issued"][0] < rows["start"][0] < rows["end"][0] < rows["start"][1]
    assert set(rows["end"][1:]) == set(rows["start"][2:]) == {UNKNOWN}


def test_it_is_done_only_when_every_channel_of_every_task_has_stopped(plugin):
    begin(plugin)
    first, second = plugin("collective 2"), plugin("collective 1")
    plugin("end")
    run_channels(plugin, first)
    assert states(plugin) == [STARTED]
    run_channels(plugin, second, 1)
    assert states(plugin) == [DONE]


def test_a_later_completion_overrides_a_missing_stop(plugin):
    first, second = all_reduce(plugin), all_reduce(plugin)
    late = plugin("start", first)
    run_channels(plugin, second)
    plugin("stop", late)
    rows = plugin.load().ranks[0].collectives
    assert rows["state"].tolist() == [DONE, DONE]
    assert rows["end"][0] == UNKNOWN


def test_kernels_that_report_no_channels_never_look_hung(plugin):
    all_reduce(plugin)
    assert states(plugin) == [ISSUED]
    plugin("start", all_reduce(plugin))
    assert states(plugin) == [ISSUED, STARTED]


def test_each_message_of_a_batch_has_its_own_state(plugin):
    for op, peer in ((Op.RECV, 1), (Op.SEND, 1), (Op.SEND, 2)):
        begin(plugin, op, peer)
        plugin("end")
    _, receive, send = plugin("send 2"), plugin("recv 1"), plugin("send 1")
    plugin("start", receive)
    run_channels(plugin, send)
    assert states(plugin) == [STARTED, DONE, ISSUED]


def test_graph_captures_and_replays_are_left_alone(plugin):
    run_channels(plugin, all_reduce(plugin))
    run_channels(plugin, all_reduce(plugin, flags=CollectiveFlag.CAPTURED.value))
    run_channels(plugin, plugin("replay"))
    assert states(plugin) == [DONE, ISSUED]


@pytest.mark.parametrize("ending", ["destroy", "plugin 0"])
def test_nothing_stays_open_once_reports_end(plugin, ending):
    first, _ = all_reduce(plugin), all_reduce(plugin)
    channel = plugin("start", first)
    plugin(ending)
    plugin("stop", channel)
    assert states(plugin) == [ISSUED, ISSUED]


def test_nccl_reports_only_while_we_record(plugin):
    assert plugin("mask") == 70
    plugin("plugin 0")
    assert plugin("mask") == 0


def test_the_proxy_thread_races_the_host(plugin):
    plugin("counters 1")
    plugin("race_collectives 3000")
    plugin("counters 0")
    assert states(plugin) == [DONE] * 3000


@pytest.fixture
def counters(host):
    host.record()
    host("counters 1")
    return host


def issue(host, *numbers):
    for number in numbers:
        host("follow", begin(host), number)


def report(host, enqueued, started, completed, *, read=True):
    def status(*numbers):
        keys = (f"last_{key}_collective" for key in ("enqueued", "started", "completed"))
        return dict(zip(keys, map(str, numbers), strict=True))

    dump = {
        "pg_config": {"0": {"name": "0", "ranks": "[0]"}},
        "pg_status": {"0": status(enqueued, started, completed), "10": status(99, 99, 99)},
    }
    host("status", json.dumps(dump, separators=(",", ":"), sort_keys=True))
    if read:
        host("abandon 0")  # there is no such group, so this only takes a reading


def test_the_counters_are_read_unasked(counters):
    issue(counters, 1, 2, 3)
    report(counters, 3, -1, 1, read=False)
    wait_until(lambda: states(counters) == [DONE, UNFINISHED, UNFINISHED])
    rank = counters.load().ranks[0]
    assert list(rank.progress.values()) == [Progress(3, 1, None)]
    assert set(rank.collectives["end"]) == {UNKNOWN}


def test_with_timing_they_tell_started_from_queued(counters):
    issue(counters, 1, 2, 3, 4)
    report(counters, 4, 2, 1)
    assert states(counters) == [DONE, STARTED, QUEUED, QUEUED]


def test_torch_numbers_batches_and_captures_differently(counters):
    issue(counters, 5, 5, 5, 9, 10)
    report(counters, 10, -1, 5)
    assert states(counters) == [DONE, DONE, DONE, UNFINISHED, UNFINISHED]


@pytest.mark.parametrize("reading", [(-1, -1, -1), (1, -1, 70)], ids=["no watchdog", "a send's"])
def test_counters_that_are_not_about_the_call_leave_it_unknown(counters, reading):
    issue(counters, 1)
    report(counters, *reading)
    assert states(counters) == [ISSUED]


@pytest.mark.parametrize("ending", [f"abandon {GROUP}", "counters 0", "pause 1"])
def test_what_is_open_when_reading_ends_is_unknown(counters, ending):
    issue(counters, 1, 2)
    report(counters, 2, -1, 1)
    counters(ending)
    begin(counters)
    assert states(counters) == [DONE, ISSUED, ISSUED]


def test_what_an_abort_ends_is_not_taken_for_finished(counters):
    issue(counters, 1, 2)
    report(counters, 2, -1, 1, read=False)
    counters("abort", GROUP)
    report(counters, 2, -1, 2)  # the watchdog counts a failed call as completed
    assert states(counters) == [DONE, State.RETIRED]


def test_a_captured_call_ends_the_use_of_the_counters(counters):
    assert counters("follow", begin(counters), 1) == 1
    assert counters("follow", begin(counters, flags=CollectiveFlag.CAPTURED.value), 2) == 0
