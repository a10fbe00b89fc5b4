"""Waiting, bandwidth and the critical path."""

import pytest
from support.profiles import US, build_run, each_step
from support.simulation import Fault, Simulation

import rankscope
from rankscope.core.model.collectives import Group, Op
from rankscope.core.model.tables import SpanKind
from rankscope_profiler.summary.overview import summarize


def arriving(at, end=900, steps=10, **options):
    """A rank that computes until `at(step)`, and then all-reduces until `end`."""

    def fill(rank, start, step):
        rank.host("aten::mm", start, start + at(step) - 10)
        rank.collective(start + at(step), start + end, **options)

    return each_step(fill, [1000] * steps)


EARLY, LATE = arriving(lambda step: 300), arriving(lambda step: 800)


def path_of(summary):
    path = summary.critical_path
    assert sum(part.time_ns for part in path.parts) == path.time_ns
    return {(one.rank, one.place, one.activity): one.time_ns / US for one in path.parts}


def test_a_collective_is_split_at_the_last_arrival():
    summary = summarize(build_run(EARLY, EARLY, LATE, EARLY))
    early, late = summary.ranks[0].collectives[0], summary.ranks[2].collectives[0]
    assert (early.waiting_ns, early.transfer_ns) == (5000 * US, 1000 * US)
    assert (late.waiting_ns, late.transfer_ns) == (0, 1000 * US)
    assert early.bus_bytes_per_s == round(4 * 2**20 * 2 * 3 / 4 / 100e-6)
    assert [one.steps.breakdown.waiting_ns / US for one in summary.ranks] == [500, 500, 0, 500]
    assert vars(summary.waited_for) == {
        "rank": 2,
        "caused_ns": 5000 * US,
        "last_in": 10,
        "collectives": 10,
        "clock_error_ns": 0,
    }


def test_a_skewed_clock_does_not_move_the_blame():
    summary = summarize(build_run(EARLY, EARLY, LATE, skews=(0, 70_000, -9000)))
    assert (summary.waited_for.rank, summary.waited_for.clock_error_ns) == (2, 100 * US)
    assert summary.ranks[1].collectives[0].waiting_ns == 5000 * US


def test_nobody_is_named_within_the_error_of_the_clocks():
    ranks = arriving(lambda step: 100), arriving(lambda step: 300)
    assert summarize(build_run(*ranks)).waited_for.rank == 1
    summary = summarize(build_run(*ranks, skews=(0, 0)))
    assert summary.waited_for is None
    assert summary.ranks[0].waiting.clock_error_ns >= 200 * US


def test_nobody_is_named_when_ranks_take_turns_or_differ_little():
    turns = [arriving(lambda step, own=own: 800 if step % 2 == own else 300) for own in (0, 1)]
    assert summarize(build_run(*turns)).waited_for is None
    assert summarize(build_run(LATE, arriving(lambda step: 810))).waited_for is None


@pytest.mark.parametrize(("last_in", "named"), [(6, None), (9, 0)])
def test_of_two_ranks_that_wait_for_each_other_one_must_cause_twice_as_much(last_in, named):
    first = arriving(lambda step: 800 if step <= last_in else 300)
    second = arriving(lambda step: 300 if step <= last_in else 800)
    late = summarize(build_run(first, second)).waited_for
    assert (late and late.rank) == named


def test_a_wait_after_the_last_step_is_not_one_of_the_steps():
    def then_a_barrier(member, at):
        def fill(rank):
            member(rank)
            rank.collective(at, 90_000, op=Op.BARRIER)

        return fill

    run = build_run(then_a_barrier(EARLY, 89_000), then_a_barrier(LATE, 11_000))
    assert summarize(run).waited_for.rank == 1


def test_a_rank_that_only_passes_a_wait_on_is_not_named():
    def member(*calls):
        def fill(rank, start, step):
            for group, name, members, at, end in calls:
                assert rank.run.groups.intern(Group(name, members)) == group
                rank.collective(start + at, start + end, group=group, seq=step)

        return each_step(fill, [1000] * 5)

    first, second = (2, "first", (0, 1)), (3, "second", (1, 2))
    ranks = (
        member((*first, 600, 620)),
        member((*first, 100, 620), (*second, 700, 720)),
        member((*second, 100, 720)),
    )
    assert summarize(build_run(*ranks)).waited_for.rank == 0
    without_the_cause = build_run(*ranks)
    del without_the_cause.ranks[0]
    assert summarize(without_the_cause).waited_for is None


@pytest.mark.parametrize("shape", [(1, 1, 8), (2, 1, 4), (2, 2, 2)])
@pytest.mark.parametrize("slow", [None, 1, 6])
def test_in_a_parallel_job_on_several_hosts_only_the_slow_rank_is_named(tmp_path, shape, slow):
    faults = () if slow is None else (Fault("slow", slow, 1),)
    clocks = {1: (3_000_000_000, 20e-6), 3: (-40_000_000, -30e-6)}
    job = Simulation(*shape, faults=faults, ranks_per_host=2, clock_errors=clocks)
    named = summarize(rankscope.load(job.write(tmp_path))).waited_for
    assert (named and named.rank) == slow


def test_the_root_of_a_broadcast_that_left_early_did_not_wait():
    root = arriving(lambda step: 100, end=150, op=Op.BROADCAST)
    summary = summarize(build_run(root, arriving(lambda step: 800, op=Op.BROADCAST)))
    assert summary.ranks[0].collectives[0].waiting_ns == 0
    assert summary.waited_for is None


def test_a_wait_that_overlaps_computation_is_not_lost_time():
    def overlapped(rank, start, step):
        rank.collective(start + 100, start + 900)
        rank.host("aten::mm", start + 110, start + 700)

    rank = summarize(build_run(each_step(overlapped, [1000] * 10), LATE)).ranks[0]
    assert rank.collectives[0].waiting_ns == 7000 * US
    assert rank.steps.breakdown.waiting_ns == 100 * US


def test_a_receive_waits_for_its_send_and_nobody_is_blamed():
    receiver = arriving(lambda step: 100, op=Op.RECV, peer=1)
    summary = summarize(build_run(receiver, arriving(lambda step: 800, op=Op.SEND, peer=0)))
    assert summary.ranks[0].steps.breakdown.waiting_ns == 700 * US
    assert summary.waited_for is None


def test_one_rank_alone_cannot_tell_waiting():
    run = build_run(EARLY, LATE)
    del run.ranks[1]
    rank = summarize(run).ranks[0]
    assert (rank.collectives[0].waiting_ns, rank.steps.breakdown.waiting_ns) == (None, None)
    assert (rank.collectives[0].ranks_seen, rank.collectives[0].group_size) == (1, 2)


def test_the_critical_path_goes_through_the_late_rank():
    path = path_of(summarize(build_run(EARLY, LATE)))
    assert path == {
        (1, "host", "forward"): 790,
        (1, "host", "other"): 10,
        (0, "host", "communication"): 100,
        (0, "host", "other"): 100,
    }


@pytest.mark.parametrize("skews", [None, (0, 123_456)])
def test_the_critical_path_crosses_host_streams_and_ranks(skews):
    def on_gpu(loading):
        def fill(rank, start, step):
            rank.host("enumerate(DataLoader)", start, start + loading, SpanKind.DATA_LOADER)
            now = start + loading
            rank.kernel("gemm", now + 2, now + 200, launched=now)
            rank.kernel("beside", now + 6, now + 50, launched=now + 4, stream=9)
            rank.collective(now + 200, start + 800, gpu=True, issued=now + 10)
            rank.kernel("update", start + 800, start + 900, launched=now + 20)
            rank.host("cudaStreamSynchronize", now + 30, start + 900, SpanKind.RUNTIME)

        return each_step(fill, [1000] * 3)

    summary = summarize(build_run(on_gpu(50), on_gpu(500), skews=skews))
    assert path_of(summary) == {
        (1, "host", "data"): 500,
        (1, "host", "forward"): 2,
        (1, "stream 7", "compute"): 198,
        (0, "stream 20", "communication"): 100,
        (0, "stream 7", "compute"): 100,
        (0, "host", "other"): 100,
    }
    route = [(one.rank, one.place) for one in summary.critical_path.segments]
    assert route == [(1, "host"), (1, "stream 7"), (0, "stream 20"), (0, "stream 7"), (0, "host")]
    assert bool(summary.critical_path.clock_error_ns) == bool(skews)


def test_a_host_that_runs_ahead_is_not_on_the_critical_path():
    def fill(rank, start, step):
        rank.kernel("gemm", 900 + step * 1000, 1900 + step * 1000, launched=start)

    assert path_of(summarize(build_run(each_step(fill, [10, 10, 12, 11])))) == {
        (0, "stream 7", "compute"): 1000
    }
