import numpy as np
import pytest
from support.paced_runs import MS, PacedRun, data_parallel
from support.simulation import Fault, Simulation
from support.slowdown_findings import blamed, stragglers

import rankscope
from rankscope.core.model.collectives import Op
from rankscope.core.model.frames import Frame
from rankscope.core.model.notes import RawNote
from rankscope.core.model.span_kind import SpanKind
from rankscope.core.model.tables import SAMPLES, SPANS
from rankscope_flight_recorder.capture.cpu_allowance import cpu_quota
from rankscope_flight_recorder.stragglers.cpu_limits import CpuAllowance


def slow_job(tmp_path, **sizes):
    return rankscope.load(
        Simulation(**sizes, steps=40, faults=(Fault("slow", 1, 10),)).write(tmp_path)
    )


def test_it_says_since_when_and_at_what_cost(tmp_path):
    (finding,) = stragglers(slow_job(tmp_path, data=4))
    # 160 ms are added to a step of 20 ms of work and two collectives.
    assert (finding.culprits, finding.step) == ((1,), 10)
    assert "costs 87% of the time" in finding.summary or "costs 88% of" in finding.summary


@pytest.mark.parametrize("sizes", [{"data": 1, "pipeline": 4}, {"data": 2, "pipeline": 3}])
def test_unequal_stages_are_none_but_a_stage_that_slows_down_is(tmp_path, sizes):
    assert (
        stragglers(rankscope.load(Simulation(**sizes, steps=80).write(tmp_path / "healthy"))) == []
    )
    assert [finding.culprits for finding in stragglers(slow_job(tmp_path / "slow", **sizes))] == [
        (1,)
    ]


def test_a_rank_that_the_scheduler_happened_to_keep_off_the_cores_is_none(tmp_path):
    run = slow_job(tmp_path, data=4)
    run.ranks[1].steps["descheduled"][10:] = 160 * 10**6
    assert stragglers(run) == []


def test_the_line_comes_from_the_thread_that_trains(tmp_path):
    run = slow_job(tmp_path, data=4)
    rank, samples = run.ranks[1], SAMPLES.rows(2)
    rank.process.training_thread = 77
    samples["start"], samples["end"] = rank.steps["start"][10], rank.steps["end"][-1]
    samples["count"], samples["thread"] = 100, [rank.process.pid, 77]
    samples["stack"] = [run.stacks.intern((Frame("/srv/job.py", at, "f"),)) for at in (1, 2)]
    rank.provide("samples", samples)
    assert stragglers(run)[0].locations[0].line == 2


def test_the_garbage_collector_is_named(tmp_path):
    run = slow_job(tmp_path, data=4)
    spans = SPANS.rows(30)
    spans["start"] = run.ranks[1].steps["start"][10:]
    spans["end"], spans["kind"] = spans["start"] + 150 * 10**6, SpanKind.GARBAGE_COLLECTION
    run.ranks[1].provide("spans", spans)
    assert stragglers(run)[0].summary.endswith("in the garbage collector")


@pytest.mark.parametrize("hidden", ["steps", "ends"])
def test_it_needs_neither_steps_nor_the_ends_of_collectives(tmp_path, hidden):
    run = slow_job(tmp_path, data=4)
    for rank in run:
        if hidden == "steps":
            rank.provide("steps", rank.steps[:0])
        else:
            rank.collectives["end"] = np.int64(-1)
            rank.provide("collectives", rank.collectives)
    assert [finding.culprits for finding in stragglers(run)] == [(1,)]


def every(period, rank, milliseconds=300, steps=60, size=4):
    delays = np.zeros((steps, size))
    delays[period - 1 :: period, rank] = milliseconds
    return delays


@pytest.mark.parametrize(("period", "rank"), [(2, 2), (6, 2), (6, 0), (10, 0), (20, 0)])
def test_a_delay_now_and_then_is_a_straggler_on_any_rank(period, rank):
    (finding,) = stragglers(data_parallel(every(period, rank, steps=120)))
    assert finding.culprits == (rank,) and finding.step in (period - 1, 3)
    assert finding.locations[0].line == 5 and "until" not in finding.summary


@pytest.mark.parametrize("missing", [None, 3])
def test_a_wait_counts_though_its_end_was_noted_after_the_step(missing):
    run = data_parallel(every(2, 3))
    run.ranks[1].collectives["end"] += 2 * MS
    run.ranks.pop(missing, None)
    assert blamed(run) == ([] if missing else [(3,)])


def test_a_barrier_after_the_delay_excuses_nothing():
    def program(rank, step):
        if step % 2:
            yield "work", 300 * (rank == 0), 5
            yield Op.BARRIER, 6
        yield "work", 20, 7
        yield Op.ALL_REDUCE, 8

    assert blamed(PacedRun(3, 60, program).run) == [(0,)]


@pytest.mark.parametrize("size", [2, 4, 8])
def test_delays_that_strike_any_rank_name_none(size):
    for seed in range(6):
        struck = np.random.default_rng(seed).integers(size, size=60)
        assert blamed(data_parallel(300 * np.eye(size)[struck])) == []


@pytest.mark.parametrize("size", [2, 3])
def test_heavy_noise_names_nobody(size):
    for seed in range(12):
        delays = 10 * np.random.default_rng(seed).pareto(1.2, (150, size))
        assert blamed(data_parallel(delays)) == [], seed


def test_ranks_that_are_slow_alike_share_a_finding():
    assert blamed(data_parallel(every(1, 1, 50) + every(1, 3, 50))) == [(1, 3)]


def test_a_ring_is_no_pipeline():
    def program(rank, step):
        yield "work", 20 + 300 * (rank == 2), 5
        yield "post", Op.SEND, 6, (rank + 1) % 4
        yield Op.RECV, 7, (rank - 1) % 4
        yield Op.ALL_REDUCE, 8

    assert blamed(PacedRun(4, 30, program).run) == [(2,)]


def test_work_that_nobody_waits_for_is_no_straggler():
    def program(rank, step):
        yield "work", (200, 20, 90)[rank], 5
        yield Op.ALL_REDUCE, 8 if rank else 80  # rank 0 has a function, and so a role, of its own

    assert blamed(PacedRun(3, 60, program).run) == []


def test_the_clients_of_one_server_are_compared_with_each_other():
    def program(rank, step, slow):
        if rank:
            yield "work", 20 + 200 * (rank == slow), 5
            yield Op.SEND, 6, 0
            yield Op.RECV, 7, 0
        else:
            yield from ((Op.RECV, 8, client) for client in (1, 2, 3))
            yield "work", 100, 9
            yield from ((Op.SEND, 10, client) for client in (1, 2, 3))

    assert blamed(PacedRun(4, 30, lambda rank, step: program(rank, step, None)).run) == []
    assert blamed(PacedRun(4, 30, lambda rank, step: program(rank, step, 2)).run) == [(2,)]


@pytest.mark.parametrize(("callers", "expected"), [(["learn"], []), (["act", "launch"], [(0,)])])
def test_roles_differ_by_who_calls_a_shared_function_but_not_by_who_launched(callers, expected):
    run = data_parallel(every(1, 0))
    for rank in run:
        names = ["sync", *(["act"] if rank.number else callers)]
        stack = tuple(Frame("/srv/train.py", 1, name) for name in names)
        rank.collectives["stack"] = run.stacks.intern(stack)
    assert blamed(run) == expected


def test_stages_that_all_grow_are_no_stragglers():
    def program(rank, step):
        if rank:
            yield Op.RECV, 4, 0
        yield "work", (10, 40)[rank] * (1 + step / 10), 5
        if not rank:
            yield Op.SEND, 6, 1

    assert blamed(PacedRun(2, 60, program).run) == []


@pytest.mark.parametrize(("late", "expected"), [(3, []), (60, [(1,)])])
def test_a_delay_counts_once_however_many_buckets_are_in_flight(late, expected):
    def program(rank, step):
        yield "work", late * rank, 5
        for _ in range(12):
            yield "work", 8, 7
            yield "post", Op.ALL_REDUCE, 7
        yield "wait", 7

    assert blamed(PacedRun(2, 80, program, jitter=0.03).run) == expected


def test_a_crowded_host_does_not_hide_real_work():
    run = data_parallel(every(1, 2, 1000))
    run.ranks[2].steps["descheduled"] = 900 * MS
    assert blamed(run) == [(2,)]


@pytest.mark.parametrize(
    ("difference", "words"),
    [
        ({"cores": [3]}, "it is pinned to core 3"),
        ({"niceness": 19}, "it runs at nice 19"),
        ({"quota": 0.5, "throttled_ns": 6000 * MS}, "a CPU limit of 0.5 cores"),
        ({"host": "other"}, "its host is crowded"),
    ],
)
def test_a_rank_that_something_keeps_off_the_cores_is_reported_as_that(difference, words):
    run = data_parallel(every(1, 2, 100))
    usual = CpuAllowance(cores=[0, 1, 2, 3], niceness=0, quota=None, throttled_ns=0).content()
    for rank in run:
        facts = usual | difference if rank.number == 2 else usual
        rank.process.host = facts.get("host", "host")
        rank.notes.append(RawNote(CpuAllowance.KIND, 0, 0, facts))
    run.ranks[2].steps["descheduled"] = 0 if "quota" in difference else 100 * MS
    (finding,) = stragglers(run)
    assert finding.culprits == (2,) and words in finding.summary


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/job/rank", {"job/cpu.max": "50000 100000", "job/cpu.stat": "throttled_usec 7"}),
        (
            "3:cpu:/hidden",
            {
                "cpu/cpu.cfs_quota_us": "50000",
                "cpu/cpu.cfs_period_us": "100000",
                "cpu/cpu.stat": "nr_periods 1\nthrottled_time 7000",
            },
        ),
    ],
)
def test_the_cpu_limit_is_read_from_either_kind_of_control_group(tmp_path, groups, files):
    for name, text in {"self/cgroup": groups, "job/rank/cpu.max": "max 100000", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cpu_quota(str(tmp_path), str(tmp_path)) == (0.5, 7000)
    assert cpu_quota(tmp_path / "missing", tmp_path) is None


def on_devices(slow_rank=None, kernel=0, host=0, reads=(0,)):
    def program(rank, step):
        is_slow = rank == slow_rank
        yield "work", host * is_slow, 4
        yield "kernel", 30, 5
        yield Op.ALL_REDUCE, 6
        yield "kernel", 30 + kernel * is_slow, 7
        if "early" in reads:
            yield "sync", 8
        yield Op.ALL_REDUCE, 9
        yield "work", 1, 10
        if rank in reads:
            yield "sync", 11

    return PacedRun(3, 40, program, on_device=True).run


@pytest.mark.parametrize("reads", [(), (0,), (0, 1, 2), ("early",)])
@pytest.mark.parametrize("slow_rank", [0, 2])
def test_a_slow_device_is_told_from_a_slow_host(slow_rank, reads):
    assert blamed(on_devices(reads=reads)) == []
    (finding,) = stragglers(on_devices(slow_rank, kernel=60, reads=reads))
    assert finding.culprits == (slow_rank,) and "its device is slow" in finding.summary
    assert [at.line for at in finding.locations] == [6, 9]
    (finding,) = stragglers(on_devices(slow_rank, host=120, reads=reads))
    assert finding.culprits == (slow_rank,)
    assert finding.summary.endswith("its host is slow at train.py:4 in main")


@pytest.mark.parametrize(("slowness", "expected"), [({"host": 120}, []), ({"kernel": 60}, [(0,)])])
def test_on_a_crowded_host_only_the_device_can_be_blamed(slowness, expected):
    """The hosts that run ahead lose as much time, and their devices do not feel it."""
    run = on_devices(0, **slowness)
    for rank in run:
        rank.steps["descheduled"] = 0.9 * (rank.steps["end"] - rank.steps["start"])
    assert blamed(run) == expected


def test_a_slow_host_costs_nothing_while_its_device_has_work():
    assert blamed(on_devices(1, host=50, reads=())) == []


def test_hosts_alone_say_nothing_about_devices():
    run = on_devices()
    for rank in run:
        rank.collectives["start"] = rank.collectives["end"] = -1
        rank.provide("collectives", rank.collectives)
    assert blamed(run) == []
