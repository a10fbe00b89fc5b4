import pytest
from support.built_runs import IN_TORCH, BuiltRun, line, tensor

from rankscope.core.model.collectives import Call, Op


def same(spec, reduce_op=""):
    return Call((spec,), (spec,), reduce_op)


@pytest.mark.parametrize(
    ("usual", "odd", "words"),
    [
        ({}, {"op": Op.ALL_GATHER}, "called all_gather where"),
        ({}, {"call": same(tensor(8, dtype="int32"))}, "passed int32[8]"),
        ({}, {"call": same(tensor(9))}, "passed float32[9]"),
        ({"call": same(tensor(2, 4))}, {"call": same(tensor(4, 2))}, "passed float32[4, 2]"),
        ({"call": same(tensor(8), "sum")}, {"call": same(tensor(8), "max")}, "with MAX where"),
        (
            {"op": Op.BROADCAST, "peer": 0},
            {"op": Op.BROADCAST, "peer": 2},
            "named rank 2 as the root",
        ),
    ],
)
def test_the_minority_is_named_with_what_it_did(usual, odd, words):
    job = BuiltRun(4).issue(range(4)).issue([0, 1, 3], **usual).issue([2], **odd)
    (finding,) = job.findings()
    assert (finding.kind, finding.culprits, finding.victims) == ("mismatch", (2,), (0, 1, 3))
    assert words in finding.summary


UNEVEN = (tensor(1), tensor(5))


@pytest.mark.parametrize(
    ("op", "first", "second"),
    [
        (Op.ALL_REDUCE, same(tensor()), same(tensor(1))),
        (Op.BROADCAST, same(tensor(2, 4)), same(tensor(8))),
        (Op.ALL_GATHER, Call(UNEVEN[:1], UNEVEN), Call(UNEVEN[1:], UNEVEN)),
        (Op.ALL_GATHER, Call((tensor(3),), (tensor(3),) * 2), Call((tensor(3),), (tensor(6),))),
        (Op.GATHER, Call((tensor(3),), (tensor(3),) * 2), Call((tensor(3),))),
        (Op.SCATTER, Call((tensor(3),) * 2, (tensor(3),)), Call((), (tensor(3),))),
        (
            Op.ALL_TO_ALL,
            Call((tensor(3),), (tensor(1),), "", (1, 2), (1, 0)),
            Call((tensor(4),), (tensor(6),), "", (0, 4), (2, 4)),
        ),
    ],
)
def test_legal_differences_are_no_mismatch(op, first, second):
    assert BuiltRun(2).issue([0], op, call=first).issue([1], op, call=second).verdicts() == []


def test_splits_that_the_peers_do_not_expect_name_the_sender():
    even, greedy = (
        Call((tensor(3),), (tensor(3),)),
        Call((tensor(5),), (tensor(3),), "", (2, 1, 2), (1, 1, 1)),
    )
    (finding,) = (
        BuiltRun(3)
        .issue([0, 2], Op.ALL_TO_ALL, call=even)
        .issue([1], Op.ALL_TO_ALL, call=greedy)
        .findings()
    )
    assert (
        finding.culprits == (1,)
        and "rank 1 sends 2 elements to rank 0, which expects 1" in finding.summary
    )


def test_a_tie_with_no_history_convicts_nobody():
    job = BuiltRun(2).issue([0]).issue([1], Op.BARRIER, at=11)
    assert job.verdicts() == [("mismatch", (), (0, 1))]


def test_a_majority_that_a_missing_rank_could_tie_convicts_nobody():
    job = BuiltRun(4).issue([0, 1]).issue([2], Op.BARRIER, at=11)
    del job.run.ranks[3]
    assert job.verdicts() == [("mismatch", (), (2,))]


def test_history_knows_what_is_due_every_fifth_step():
    job = BuiltRun(2)
    for step in range(1, 16):
        job.issue([0, 1])
        if step % 5 == 0:
            job.issue([0, 1] if step < 15 else [0], Op.BARRIER, at=11)
    assert job.issue([1]).verdicts() == [("mismatch", (1,), ())]


def test_sizes_that_always_change_are_no_habit():
    job = BuiltRun(2)
    for size in range(1, 9):
        job.issue([0, 1], call=same(tensor(size)))
    job.issue([0], call=same(tensor(8))).issue([1], call=same(tensor(20)))
    assert job.verdicts() == [("mismatch", (), (0, 1))]


def alternating(job, rounds):
    for _ in range(rounds):
        job.issue(job.everyone, at=10).issue(job.everyone, at=11)
    return job


def test_equal_calls_from_swapped_sites_are_a_mismatch():
    job = (
        alternating(BuiltRun(2), 3)
        .issue([0], at=10)
        .issue([0], at=11)
        .issue([1], at=11)
        .issue([1], at=10)
    )
    (finding,) = alternating(job, 1).findings()
    assert finding.culprits == (1,) and [one.line for one in finding.locations] == [11, 10]


def test_an_extra_call_is_traced_to_its_own_line():
    job = alternating(alternating(BuiltRun(3), 3).issue([2], at=50), 2).issue([0, 1])
    (finding,) = job.findings()
    assert (finding.culprits, finding.locations[0].line) == ((2,), 50)


def test_a_branch_for_rank_zero_is_no_mismatch():
    job = BuiltRun(3)
    for _ in range(4):
        alternating(job, 2).issue([0], Op.BARRIER, at=20).issue([1, 2], Op.BARRIER, at=22)
    assert job.verdicts() == []


def test_a_stand_in_call_for_an_empty_batch_is_no_mismatch():
    job = BuiltRun(2)
    for empty in ([], [], [0, 1], [], [0, 1], [1], [], [0]):
        job.issue(empty, at=30).issue({0, 1} - set(empty), at=10).issue([0, 1], at=11)
    assert job.verdicts() == []


def test_calls_captured_into_a_graph_are_not_lined_up():
    assert alternating(BuiltRun(2).issue([0], Op.BARRIER, captured=True), 2).verdicts() == []


def test_a_message_of_another_type_is_pinned_on_the_side_that_changed():
    job = BuiltRun(2)
    for seq in range(1, 6):
        sent = tensor(8, dtype="float16" if seq == 5 else "float32")
        job.issue([0], Op.SEND, peer=1, seq=seq, call=Call((sent,)))
        job.issue([1], Op.RECV, peer=0, seq=seq, call=Call((), (tensor(8),)))
    (finding,) = job.findings()
    assert finding.summary == "Rank 0 sent float16[8] where rank 1 expected float32[8]"
    assert finding.culprits == (0,)


@pytest.mark.parametrize(("at", "ran_out"), [(1, False), (4, True)])
def test_only_a_call_below_the_step_means_too_few_batches(at, ran_out):
    job = BuiltRun(3)
    in_backward = job.run.stacks.intern((IN_TORCH._replace(function="backward"), line(2)))
    for step in range(4):
        job.issue([0, 1] if step == 3 else range(3), step=step, stack=in_backward)
    job.issue([2], Op.BARRIER, step=3, at=at)
    assert ("rank 2 ran 3 steps" in job.findings()[0].summary) == ran_out
