"""Cycles and pairs, where the obvious majority is missing or misleads."""

import numpy as np
import pytest
from support.built_runs import IN_TORCH, SECOND, BuiltRun, line

from rankscope.core.model.collectives import Op, State
from rankscope.core.model.notes import RawNote
from rankscope.core.model.span_kind import SpanKind
from rankscope.core.model.tables import SPANS


def test_a_majority_that_does_something_new_is_not_blamed_for_it():
    job = BuiltRun(4)
    for _ in range(6):
        job.issue(range(4))
    job.issue([0, 1, 3], Op.BARRIER, at=20, members=[3, 2, 1, 0], state=State.STARTED)
    assert job.issue([2], state=State.STARTED).verdicts() == [("deadlock", (2,), ())]


def test_a_skipped_layer_is_found_behind_calls_that_look_alike():
    job = BuiltRun(2)
    for step in range(7):
        for rank in range(2):
            layers = 2 if (rank, step) == (1, 6) else 3
            calls = [(Op.ALL_GATHER, 10)] * layers
            calls += [(Op.ALL_GATHER, 11), (Op.REDUCE_SCATTER, 11)] * layers
            for op, at in calls[: 4 if step == 6 else None]:
                frames = (IN_TORCH._replace(line=at), line(30))
                job.issue([rank], op, step=step, stack=job.run.stacks.intern(frames))
    (finding,) = job.findings()
    assert finding.culprits == (1,)
    assert any(one.startswith("Earlier in this step, rank 1") for one in finding.evidence)


def test_sister_groups_decide_for_a_pair():
    job = BuiltRun(4).issue(range(4)).issue([0, 1], at=11, members=[0, 1])
    job.issue([2], at=11, members=[2, 3]).issue([3], Op.BARRIER, at=12, members=[2, 3])
    assert job.verdicts() == [("mismatch", (3,), ())]


def test_a_changed_tag_is_a_broken_habit():
    job = BuiltRun(2)
    for seq in range(1, 6):
        job.issue([0], Op.SEND, peer=1, tag=1, seq=seq).issue([1], Op.RECV, peer=0, tag=1, seq=seq)
    job.issue([0], Op.SEND, peer=1, tag=7, seq=1, state=State.STARTED)
    job.issue([1], Op.RECV, peer=0, tag=1, seq=6, state=State.STARTED)
    assert job.verdicts() == [("deadlock", (0,), ())]


def test_the_callers_of_a_shared_helper_are_among_the_locations():
    job = BuiltRun(3)
    for ranks, op, caller in (([0, 1], Op.ALL_REDUCE, 20), ([2], Op.BARRIER, 21)):
        job.issue(ranks, op, stack=job.run.stacks.intern((line(5), line(caller))))
    assert [one.line for one in job.findings()[0].locations] == [5, 5, 21, 20]


LOW, HIGH = [0, 1], [2, 3]


@pytest.mark.parametrize(
    ("calls", "stuck", "blame"),
    [
        ([[LOW], [], [], []], [0], ((0,), ())),
        ([[LOW], [], [LOW], [LOW]], [0], ((1,), ())),
        ([[LOW, HIGH]] * 3 + [[HIGH]], [2], ((3,), ())),
        ([[LOW, HIGH], [LOW, HIGH], [HIGH, LOW], [LOW, HIGH]], [3], ((2,), ())),
        ([[LOW], []], [0], ((), (0, 1))),
    ],
)
def test_calls_of_new_group_that_differ_are_a_mismatch(calls, stuck, blame):
    job = BuiltRun(len(calls))
    for rank, groups in zip(job.run, calls, strict=True):
        spans = SPANS.rows(1 + len(groups))
        spans["kind"], spans["start"] = SpanKind.GROUP_SETUP, np.arange(1, len(spans) + 1) * SECOND
        spans["name"] = job.run.strings.intern("new_group")
        spans["name"][0] = job.run.strings.intern("init_process_group")
        rank.provide("spans", spans)
        first = {"function": "init_process_group", "number": 1}
        rank.notes = [RawNote("setup", SECOND - 1, 0, first), RawNote("setup_done", SECOND, 0, {})]
        for members, start in zip(groups, spans["start"][1:].tolist(), strict=True):
            if rank.number in members:
                data = {"function": "new_group", "members": members, "number": 1}
                rank.notes += [
                    RawNote("setup", start - 1, 0, data),
                    RawNote("setup_done", start, 0, {}),
                ]
        if rank.number in stuck:
            rank.notes.pop()
    job.issue(set(job.everyone) - set(stuck), state=State.STARTED)
    assert job.verdicts() == [("mismatch", *blame)]
