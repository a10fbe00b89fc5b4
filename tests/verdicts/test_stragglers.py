import numpy as np
import pytest
from support.simulation import Fault, Simulation

import rankscope
from rankscope.core.span_kind import SpanKind
from rankscope.core.tables import SPANS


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
