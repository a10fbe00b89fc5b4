"""Waits as an accelerator makes them, where the host runs ahead and ends may be unknown."""

import pytest
from support.built_runs import IN_TORCH, NOW, SECOND, BuiltRun, line

from rankscope.core.model.collectives import CollectiveFlag, Op, State
from rankscope.core.model.frames import Frame
from rankscope.core.model.kernel_waits import Blocker, KernelWait
from rankscope.core.model.process import Ending, Fate, ThreadState
from rankscope.core.model.tables import STEPS

IN_SYNC = Frame("/env/site-packages/torch/cuda/__init__.py", 1, "synchronize")


def ahead(job, ranks, state):
    for _ in range(5):
        job.issue(ranks, state=state, on_device=True)
    return job


def test_never_issued_is_found_even_where_ends_are_unknown():
    job = ahead(BuiltRun(3).issue(range(3), state=State.ISSUED), [0, 1], State.ISSUED)
    (finding,) = job.stands_at([2], line(7)).findings()
    assert (finding.kind, finding.culprits, finding.locations[0].line) == ("stall", (2,), 7)


def test_unknown_ends_and_silence_are_no_hang():
    assert ahead(BuiltRun(3), range(3), State.ISSUED).stands_at(range(3), line(7)).verdicts() == []


def test_a_gpu_that_never_got_there_is_named():
    job = (
        BuiltRun(3)
        .issue([0, 1], state=State.STARTED, on_device=True)
        .issue([2], state=State.QUEUED, on_device=True)
    )
    (finding,) = ahead(job, range(3), State.QUEUED).findings()
    assert finding.culprits == (2,) and "device of rank 2 never got to" in finding.summary


def test_started_everywhere_is_a_hang_with_nobody_to_blame():
    job = BuiltRun(3).issue(range(3), state=State.STARTED, on_device=True)
    (finding,) = ahead(job, range(3), State.QUEUED).findings()
    assert (finding.kind, finding.culprits, finding.suspects) == ("hang", (), ())
    assert "started on every rank but never finished" in finding.summary


def test_a_host_in_a_device_sync_is_no_culprit_on_that_alone():
    job = (
        BuiltRun(3)
        .issue([0, 1], state=State.STARTED, on_device=True)
        .stands_at([2], IN_SYNC, line(7))
    )
    assert job.verdicts() == [("stall", (), (2,))]


def test_a_wait_is_no_hang_before_its_time():
    job = BuiltRun(2).issue([0], state=State.STARTED, issued=NOW - 59 * SECOND)
    assert job.verdicts() == []


def test_waits_are_followed_across_groups_to_several_culprits():
    job = BuiltRun(6).issue([0, 1], state=State.STARTED, members=[0, 1, 2, 3])
    job.issue([2], state=State.STARTED, members=[2, 4]).issue(
        [3], state=State.STARTED, members=[3, 5]
    )
    job.stands_at([4], line(7), blocker=Blocker.SLEEP).stands_at([5], line(8), blocker=Blocker.LOCK)
    assert job.verdicts() == [("stall", (4,), ()), ("stall", (5,), ())]


def test_a_host_convicts_nobody_that_it_cannot_see():
    job = BuiltRun(4).issue([0, 1], state=State.STARTED)
    del job.run.ranks[2], job.run.ranks[3]
    assert job.verdicts() == [("stall", (), (2, 3))]


@pytest.mark.parametrize(
    ("fate", "verdict"), [(Fate.UNKNOWN, ("stall", (), (1,))), (Fate.VANISHED, ("crash", (1,), ()))]
)
def test_a_silent_rank_is_a_culprit_only_if_it_is_known_to_have_ended(fate, verdict):
    job = BuiltRun(2).issue([0], state=State.STARTED)
    silent = job.run.ranks[1]
    silent.process.last_seen = 100 * SECOND
    silent.ending = Ending(fate, 100 * SECOND if fate is Fate.VANISHED else -1)
    assert job.verdicts() == [verdict]


def test_a_waiting_rank_that_its_watchdog_aborts_is_no_crash():
    job = BuiltRun(2).issue([0], state=State.ISSUED, on_device=True).stands_at([1], line(7))
    job.run.ranks[0].ending = Ending(Fate.SIGNAL, 700 * SECOND, signal=6)
    job.run.ranks[1].ending = Ending(Fate.VANISHED, 730 * SECOND)
    assert job.verdicts() == [("stall", (1,), ())]


def test_a_data_loaders_lost_connection_is_its_ranks_own_crash():
    job = BuiltRun(2).issue([0], state=State.STARTED)
    error = {
        "error_type": "ConnectionResetError",
        "message": "[Errno 104] Connection reset by peer",
    }
    job.run.ranks[1].ending = Ending(Fate.EXCEPTION, 100 * SECOND, (line(7),), **error)
    assert job.verdicts() == [("crash", (1,), ())]


def test_a_job_that_is_killed_whole_has_no_culprit():
    job = BuiltRun(3).issue(range(3))
    for rank in job.run:
        rank.ending = Ending(Fate.VANISHED, 100 * SECOND + rank.number * 10**7)
    assert job.verdicts() == [("crash", (), ())]


def test_a_rank_that_polls_its_call_is_waiting():
    job = (
        BuiltRun(2).issue([0], state=State.STARTED).stands_at([0], line(2), blocker=Blocker.POLLING)
    )
    assert job.stands_at([1], line(7)).verdicts() == [("stall", (1,), ())]


def beside_a_stuck_rank(**wait):
    job = BuiltRun(3).issue([2], state=State.STARTED).stands_at([0], line(7), blocker=Blocker.SLEEP)
    (finding,) = job.stands_at([1], line(2), **wait).findings()
    return finding.culprits, finding.suspects, finding.victims


def test_a_rank_at_the_store_is_a_victim_where_another_is_stuck():
    assert beside_a_stuck_rank(blocker=Blocker.STORE) == ((0,), (), (1, 2))


@pytest.mark.parametrize("blocker", [Blocker.SOCKET, Blocker.PIPE, Blocker.FILE_LOCK])
@pytest.mark.parametrize("other_end", [[100, 1], [555, 100, 1]])
def test_a_wait_leads_to_the_rank_or_worker_at_its_other_end(blocker, other_end):
    job = BuiltRun(3).issue([2], state=State.STARTED, members=[1, 2])
    job.stands_at([0], line(7), blocker=Blocker.SLEEP)
    job.stands_at([1], line(2), blocker=blocker, other_end=other_end)
    worker = ThreadState(555, "", (line(40),), worker_pid=555)
    job.run.ranks[0].threads.append(worker)
    (finding,) = job.findings()
    assert (finding.culprits, finding.victims) == ((0,), (1, 2))
    assert finding.locations[0].line == (40 if 555 in other_end else 7)


@pytest.mark.parametrize("blocker", [None, Blocker.POLLING, Blocker.SOCKET, Blocker.SHARED_LOCK])
def test_a_wait_whose_other_end_may_be_a_rank_makes_a_suspect(blocker):
    assert beside_a_stuck_rank(blocker=blocker) == ((0,), (1,), (2,))
    job = BuiltRun(3).issue([2], state=State.STARTED, members=[1, 2]).stands_at([0], line(7))
    assert job.stands_at([1], line(2), blocker=blocker).verdicts() == [("stall", (), (0, 1))]


@pytest.mark.parametrize("blocker", [Blocker.STORE, Blocker.POLLING, Blocker.SOCKET])
def test_with_no_rank_free_to_answer_the_one_that_waits_is_the_culprit(blocker):
    job = BuiltRun(2).issue([0], state=State.STARTED).stands_at([1], line(2), blocker=blocker)
    assert job.verdicts() == [("stall", (1,), ())]


def test_a_rank_that_waits_for_its_own_worker_waits_for_no_other():
    job = BuiltRun(3).issue([2], state=State.STARTED, members=[1, 2]).stands_at([0], line(7))
    job.stands_at([1], line(2), blocker=Blocker.SOCKET, other_end=[4242, 101, 1])
    assert job.verdicts() == [("stall", (1,), ())]


def test_of_several_open_calls_the_one_that_the_rank_stands_in_is_shown():
    job = BuiltRun(2).issue([0], Op.RECV, at=5, peer=1, seq=1, state=State.STARTED)
    job.issue([0], state=State.STARTED).stands_at([0], IN_TORCH, line(10)).stands_at([1], line(7))
    (finding,) = job.findings()
    assert finding.summary.endswith("in all_reduce") and finding.locations[1].line == 10


def test_a_broker_outside_the_job_may_be_waiting_for_the_stuck_rank():
    assert beside_a_stuck_rank(blocker=Blocker.SOCKET, other_end=[4242, 1]) == ((0,), (1,), (2,))


def test_a_socket_behind_a_future_leads_to_its_server():
    job = BuiltRun(3).issue([2], state=State.STARTED, members=[1, 2])
    result = Frame("/usr/lib/python3.11/concurrent/futures/_base.py", 451, "result")
    job.stands_at([0], line(7), blocker=Blocker.SLEEP)
    job.stands_at([1], result, line(2), blocker=Blocker.LOCK)
    reads = KernelWait(55, 0, Blocker.SOCKET, [100, 1])
    job.run.ranks[1].threads.append(ThreadState(55, "", (line(30),), kernel_wait=reads))
    assert job.verdicts() == [("stall", (0,), ())]


def test_an_open_receive_is_no_wait_while_steps_finish():
    job = BuiltRun(2).issue([0], Op.RECV, peer=1, seq=1, state=State.STARTED)
    steps = STEPS.rows(1)
    steps["end"] = NOW - SECOND
    job.run.ranks[0].provide(STEPS.name, steps)
    assert job.stands_at([0], IN_TORCH, line(20)).stands_at([1], line(7)).verdicts() == []


def test_kernels_that_an_abort_ended_do_not_convict_the_rank_that_was_left():
    marked = CollectiveFlag.ON_DEVICE | CollectiveFlag.MARKED | CollectiveFlag.END_MARKED
    job = BuiltRun(3).issue([0, 1], flags=marked, start=100 * SECOND, end=699 * SECOND)
    job.issue([2], flags=marked, start=100 * SECOND, state=State.STARTED)
    job.ends([0, 1], Fate.SIGNAL, 600, signal=6, message="Watchdog caught collective timeout")
    job.ends([2], Fate.SIGNAL, 601, signal=15, sent_by_parent=True)
    assert job.verdicts() == [("hang", (), ())]
