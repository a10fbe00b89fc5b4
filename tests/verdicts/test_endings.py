"""Who is to blame when ranks end, and how they end misleads."""

import pytest
from support.built_runs import IN_TORCH, NOW, SECOND, BuiltRun, line

from rankscope.core.model.collectives import Op, State
from rankscope.core.model.frames import Frame
from rankscope.core.model.process import Fate
from rankscope.core.model.tables import SAMPLES

THEN = 100 * SECOND
LOST = "[gloo/transport/tcp/pair.cc:553] Connection closed by peer"
AT_EXIT = Frame("/usr/lib/python3.11/weakref.py", 666, "_exitfunc")


def trained(size, steps=6):
    job = BuiltRun(size)
    for step in range(steps):
        job.issue(range(size), step=step)
    for rank in job.run:
        rank.process.step = steps
    return job


def cut_off(job, ranks, op=Op.ALL_REDUCE, **fields):
    job.issue(ranks, op, **{"step": 6, "end": THEN + SECOND // 10, **fields})
    return job.raises(ranks, LOST, IN_TORCH, line(10), after=0.1)


def exits(job, ranks, code=0, *stack, after=0.0):
    return job.ends(ranks, Fate.EXITED, after, exit_code=code, stack=stack)


def stopped(job, ranks):
    return job.ends(ranks, Fate.SIGNAL, 8, signal=15, sent_by_parent=True)


def test_one_call_too_many_is_not_blamed_on_the_ranks_that_finished():
    job = exits(cut_off(trained(4), [0]), [2])
    (finding,) = stopped(job, [1, 3]).stands_at([1, 3], AT_EXIT).findings()
    assert (finding.kind, finding.culprits) == ("mismatch", (0,))
    assert finding.summary == "Rank 0 called all_reduce, but ranks 1-3 had finished after 6 steps"


def test_ranks_whose_interpreter_is_gone_have_finished():
    job = trained(3).issue([0], step=6, state=State.STARTED)
    for number in (1, 2):
        job.run.ranks[number].provide("samples", SAMPLES.rows(1))
    assert job.verdicts() == [("mismatch", (0,), ())]


def test_a_majority_that_asked_to_exit_is_still_to_blame():
    job = exits(cut_off(trained(3), [0]), [1, 2], 0, line(7))
    assert job.verdicts() == [("crash", (1, 2), ())]


def test_a_normal_end_through_sys_exit_is_not_leaving_early():
    job = exits(cut_off(trained(3), [0], at=50), [1, 2], 0, line(60))
    assert job.verdicts() == [("mismatch", (0,), ())]


def test_ctrl_c_convicts_nobody_though_the_first_rank_then_kills_the_others():
    job = trained(3).ends([1, 2], Fate.VANISHED, 0)
    job.ends([0], Fate.EXCEPTION, 1, error_type="KeyboardInterrupt", stack=(line(5),))
    assert job.verdicts() == []


def test_a_kill_long_before_ctrl_c_is_still_a_crash():
    job = trained(2).ends([1], Fate.VANISHED, 0)
    job.ends([0], Fate.EXCEPTION, 30, error_type="KeyboardInterrupt", stack=(line(5),))
    assert job.verdicts() == [("crash", (1,), ())]


@pytest.mark.parametrize(
    ("last_heartbeat", "waits", "culprits"),
    [(0.1, True, [1]), (0.1, False, [1]), (-0.04, True, [1]), (-0.04, False, [0, 1])],
)
def test_a_rank_that_is_killed_right_after_anothers_error_is_a_victim(
    last_heartbeat, waits, culprits
):
    job = trained(2).issue([0] if waits else [], step=6, state=State.STARTED)
    job.raises([1], "a bad batch", line(7)).ends([0], Fate.VANISHED, last_heartbeat)
    assert sorted(job.verdicts()) == [("crash", (number,), ()) for number in culprits]


def test_the_word_runtime_does_not_make_a_timeout():
    job = stopped(cut_off(trained(3), [0, 2]), [1]).stands_at([1], line(7))
    job.raises([0, 2], f"gloo runtime error: {LOST}", IN_TORCH, line(10), after=0.1)
    assert job.verdicts() == [("crash", (1,), ())]


def test_kills_on_hosts_whose_clocks_nothing_aligns_have_no_order():
    job = BuiltRun(3).ends([0], Fate.VANISHED, 0).ends([1], Fate.VANISHED, 5)
    job.run.ranks[1].process.clock = job.run.ranks[1].process.host = "far"
    assert job.verdicts() == [("crash", (), (0, 1))]


def test_of_two_the_one_that_left_is_to_blame_only_if_the_call_was_due():
    assert exits(cut_off(trained(2), [0]), [1]).verdicts() == [("mismatch", (1,), ())]
    assert exits(cut_off(trained(2), [0], at=50), [1]).verdicts() == [("mismatch", (), (0, 1))]


def test_ranks_that_turn_a_timeout_into_their_own_error_are_victims():
    job = trained(3).issue([0, 2], end=THEN + 5 * SECOND)
    job.raises([0, 2], "step failed", line(20), after=4.99)
    assert stopped(job, [1]).stands_at([1], line(7)).verdicts() == [("stall", (1,), ())]


def test_a_call_that_fails_at_once_is_not_blamed_on_a_slow_peer():
    job = trained(2).issue([0], end=THEN + 1000).raises([0], "step failed", line(20))
    assert stopped(job, [1]).stands_at([1], line(7)).verdicts() == [("crash", (0,), ())]


def test_a_job_that_swallows_every_error_still_has_its_culprit():
    job = exits(trained(3).issue([0, 2], end=THEN + 1000), range(3), after=1)
    assert job.verdicts() == [("mismatch", (1,), ())]


@pytest.mark.parametrize("code", [0, 1])
def test_an_exit_in_answer_to_the_launcher_is_no_second_crash(code):
    job = cut_off(trained(3), [1]).ends([2], Fate.VANISHED, 0)
    assert exits(job, [0], code, line(3), after=0.15).verdicts() == [("crash", (2,), ())]


def test_a_rank_that_is_slow_to_exit_is_still_the_first_to_fail():
    job = exits(cut_off(trained(3), [0, 2]), [1], 3, line(7), after=2)
    assert job.verdicts() == [("crash", (1,), ())]


@pytest.mark.parametrize(("host", "blame"), [("host", ((1,), ())), ("far", ((), (1,)))])
def test_a_rank_that_hangs_up_is_convicted_unless_it_could_be_the_network(host, blame):
    job = stopped(cut_off(trained(3), [0, 2]), [1]).stands_at([1], line(7))
    job.run.ranks[1].process.host = host
    assert job.verdicts() == [("crash", *blame)]


def test_ddps_complaint_about_the_model_is_a_mismatch_of_the_minority():
    job = BuiltRun(3)
    text = "Rank {} has {} params, while rank {} has inconsistent {} params."
    job.raises([2], text.format(2, 4, 1, 3), line(5)).raises([1], text.format(1, 3, 0, 4), line(5))
    assert job.verdicts() == [("mismatch", (1,), ())]


@pytest.mark.parametrize(
    ("noticers", "blame"), [([2], ((2,), ())), ([1, 2, 3], ((0,), ())), ([1, 2], ((), (0, 1, 2)))]
)
def test_shapes_are_compared_with_rank_zeros_which_may_be_the_odd_one(noticers, blame):
    text = (
        "params[0] in this process with sizes [5] appears not to match sizes of the same param in "
        "process 0."
    )
    assert BuiltRun(4).raises(noticers, text, line(5)).verdicts() == [("mismatch", *blame)]


def test_a_gpu_that_touches_a_broken_peer_is_a_victim():
    job = BuiltRun(3).raises([1], "CUDA error: uncorrectable ECC error encountered", line(5))
    job.raises([0, 2], "CUDA error: Invalid access of peer GPU memory over nvlink", line(5))
    assert job.verdicts() == [("crash", (1,), ())]


def test_an_unreachable_peer_does_not_convict_the_rank_that_tried():
    job = BuiltRun(2).raises([0], "NCCL error: Connect to 10.0.0.2<44> failed : No route to host")
    assert job.verdicts() == [("crash", (), ())]


def test_a_rank_that_reached_a_monitored_barrier_is_a_victim():
    text = "Rank 1 successfully reached monitoredBarrier, but received errors while waiting"
    assert BuiltRun(3).raises([1], text, IN_TORCH, line(5)).verdicts() == [("crash", (), ())]


def test_a_workers_error_is_shown_at_the_workers_line():
    text = (
        "Caught OSError in DataLoader worker process 0.\nOriginal Traceback:\n"
        '  File "/srv/data.py", line 36, in __getitem__\n    decode()\nOSError: truncated\n'
    )
    (finding,) = BuiltRun(2).raises([1], text, line(5)).findings()
    assert [one.line for one in finding.locations] == [36, 5]
    assert finding.summary.endswith("in a DataLoader worker: truncated")


@pytest.mark.parametrize("issued_by", [[0, 2], [0, 1, 2]])
def test_a_frozen_rank_is_named_even_inside_the_collective(issued_by):
    job = trained(3).issue(issued_by, state=State.STARTED).stands_at(range(3), IN_TORCH, line(10))
    job.run.ranks[1].process.last_seen = NOW - 800 * SECOND
    (finding,) = job.findings()
    assert finding.culprits == (1,) and "is frozen" in finding.summary
