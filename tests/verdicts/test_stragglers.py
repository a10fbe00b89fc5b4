import numpy as np
import pytest
from support.built_runs import SECOND, BuiltRun
from support.simulation import Fault, Simulation

import rankscope
from rankscope.core.model.collectives import Op
from rankscope.core.model.frames import Frame
from rankscope.core.model.span_kind import SpanKind
from rankscope.core.model.tables import SAMPLES, SPANS, STEPS


def slow_job(tmp_path, **sizes):
    return rankscope.load(
        Simulation(**sizes, steps=40, faults=(Fault("slow", 1, 10),)).write(tmp_path)
    )


def stragglers(run):
    return [one for one in rankscope.analyze(run) if one.kind == "straggler"]


def test_it_says_since_when_and_at_what_cost(tmp_path):
    (finding,) = stragglers(slow_job(tmp_path, data=4))
    # 160 ms are added to a step of 20 ms of work and two collectives.
    assert (finding.culprits, finding.step) == (
        (1,),
        10,
    ) and "costs 88% of the time" in finding.summary


@pytest.mark.parametrize("sizes", [{"data": 1, "pipeline": 4}, {"data": 2, "pipeline": 3}])
def test_unequal_stages_are_none_but_a_stage_that_slows_down_is(tmp_path, sizes):
    assert (
        stragglers(rankscope.load(Simulation(**sizes, steps=200).write(tmp_path / "healthy"))) == []
    )
    assert [one.culprits for one in stragglers(slow_job(tmp_path / "slow", **sizes))] == [(1,)]


def test_a_rank_that_was_kept_off_the_cores_is_none(tmp_path):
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
    assert [one.culprits for one in stragglers(run)] == [(1,)]


def delayed(delays, *, barrier=False, ring=False, descheduled=0):
    """A job of 20 ms steps, from each step's extra milliseconds for each rank."""
    delays = np.asarray(delays) * 10**6
    count, size = delays.shape
    job, steps, start = BuiltRun(size), STEPS.rows(count), SECOND
    for step, extra in enumerate(delays):
        end = start + 21 * 10**6 + extra.max()
        for rank in range(size):
            done = {"step": step, "issued": start + 20 * 10**6 + extra[rank], "end": end - 1}
            if barrier and extra.any():
                job.issue([rank], Op.BARRIER, at=11, **done)
            for op, peer in ((Op.SEND, rank + 1), (Op.RECV, rank - 1)) if ring else ():
                job.issue([rank], op, at=12, peer=peer % size, seq=step + 1, **done)
            job.issue([rank], **done)
        steps[["start", "end", "step"]][step], start = (start, end, step), end
    for rank in job.run:
        own = steps.copy()
        own["descheduled"] = delays[:, rank.number] * descheduled
        rank.provide("steps", own)
    return [one.culprits for one in job.findings()]


def every(period, rank, milliseconds=300):
    delays = np.zeros((60, 4), np.int64)
    delays[period - 1 :: period, rank] = milliseconds
    return delays


def test_a_delay_now_and_then_is_a_straggler_unless_it_looks_like_a_chore():
    assert delayed(every(6, rank=2)) == [(2,)]
    assert delayed(every(6, rank=0)) == []
    assert delayed(every(2, rank=0)) == [(0,)]
    assert delayed(every(2, rank=0), barrier=True) == []


@pytest.mark.parametrize("size", [2, 4, 8])
def test_delays_that_strike_any_rank_name_none(size):
    for seed in range(10):
        struck = np.random.default_rng(seed).integers(size, size=60)
        assert delayed(300 * np.eye(size, dtype=np.int64)[struck]) == []


def test_a_ring_is_no_pipeline():
    assert delayed(every(1, rank=2), ring=True) == [(2,)]


def test_a_crowded_host_does_not_hide_real_work():
    assert delayed(every(1, rank=2, milliseconds=1000), descheduled=0.9) == [(2,)]
