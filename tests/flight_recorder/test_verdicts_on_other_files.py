"""From Flight Recorder dumps and logs all the way to who is blamed."""

import json

import pytest
from support import job_logs
from support.job_logs import (
    GLOO_TIMEOUT,
    LOST_PEER,
    dump_signal,
    prefixed,
    py_spy,
    timeout,
    torchrun_fails,
    traceback,
)
from support.samples import shared
from support.torch_dumps import dump, entry, save, stalled_job

import rankscope


def errors(path):
    findings = rankscope.analyze(rankscope.load(path))
    return [
        (one.kind, list(one.culprits), list(one.suspects))
        for one in findings
        if one.severity == "error"
    ]


def each(ranks, lines):
    return "".join(map(lines, ranks))


def gloo_timeout(rank):
    return traceback(GLOO_TIMEOUT, rank, inside="all_reduce")


def fingerprints(rank, other, number="SequenceNumber=21, "):
    def call(rank):
        op = "BROADCAST" if rank == 2 else "ALLREDUCE"
        return f"Rank {rank} is running collective: CollectiveFingerPrint({number}OpType={op})"

    error = f"RuntimeError: Detected mismatch between collectives on ranks. {call(rank)}, but "
    return traceback(f"{error}{call(other)}.", rank, inside="all_reduce")


GLOO_SIZES = (
    "terminate called after throwing an instance of 'gloo::EnforceNotMet'\n"
    "  what():  [enforce fail at gloo/transport/tcp/pair.cc:456] "
    "op.preamble.length <= op.nbytes. 8 vs 4\n"
)
NETWORK_ERROR = (
    "[rank{0}]:[E804 14:20:31.1 ProcessGroupNCCL.cpp:5] [Rank {0}] Collective WorkNCCL(SeqNum=9, "
    "OpType=ALLREDUCE, NumelIn=1, NumelOut=1, Timeout(ms)=600000) raised the following async "
    "exception: NCCL error: remote process exited or there was a network error\n"
    "node1:23:45 [0] net_ib.cc:1295 NCCL WARN NET/IB : Got completion from peer 10.0.0.7<39138> "
    "with error 12, opcode 0, len 0, vendor err 129\n"
)
IN_A_COLLECTIVE = "all_reduce (torch/distributed/distributed_c10d.py:9)", "main (train.py:126)"

LOGS = {
    "a rank never issued it": (job_logs.STALL, [("stall", [2], [])]),
    "a silent rank is only a suspect": (
        "world size 4\n" + each((0, 1, 2), lambda rank: timeout(rank, 7)),
        [("stall", [], [3])],
    ),
    "all wait in the same one": (each(range(4), lambda rank: timeout(rank, 7)), [("hang", [], [])]),
    "the minority's operation": (
        each((0, 1, 3), lambda rank: timeout(rank, 7)) + timeout(2, 7, "BROADCAST"),
        [("mismatch", [2], [])],
    ),
    "no minority": (timeout(0, 7) + timeout(1, 7, "BROADCAST"), [("mismatch", [], [0, 1])]),
    "equal numbers in different groups": (
        each((0, 1), lambda rank: timeout(rank, 7, group=3))
        + each((2, 3), lambda rank: timeout(rank, 7, "BROADCAST", group=4, group_rank=rank - 2)),
        [("hang", [], [])],
    ),
    "uneven all_to_all": (
        each(range(3), lambda rank: timeout(rank, 7, "ALLTOALL_BASE", elements=10 + rank // 2)),
        [("hang", [], [])],
    ),
    "behind in one group because it waits in another": (
        timeout(0, 7) + dump_signal(1, 6, 6).replace(" rank 0 and", "this local rank and"),
        [("hang", [], [])],
    ),
    "sends time out": (timeout(0, 70, "SEND") + timeout(1, 31, "RECV"), [("hang", [], [])]),
    "out of memory, and then timeouts": (
        traceback("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.", 2)
        + each((0, 1, 3), lambda rank: timeout(rank, 7))
        + torchrun_fails({0: -6, 1: -6, 2: -15, 3: -15}),
        [("crash", [2], [])],
    ),
    "the launcher names a victim": (job_logs.CRASH, [("crash", [1], [])]),
    "a bare exit status": (
        traceback(LOST_PEER, 0) + torchrun_fails({1: 3, 0: 1}),
        [("crash", [1], [])],
    ),
    "gloo times out, and one rank is silent": (
        each((0, 2, 3), gloo_timeout) + torchrun_fails({0: 1, 1: -15, 2: 1, 3: 1}),
        [("stall", [], [1])],
    ),
    "gloo aborts whoever notices a mismatch": (
        GLOO_SIZES + traceback(LOST_PEER, 1) + torchrun_fails({0: -6, 1: 1}),
        [("mismatch", [], [])],
    ),
    "fingerprints": (
        each((0, 1, 3), lambda rank: fingerprints(rank, 2)) + fingerprints(2, 0),
        [("mismatch", [2], [])],
    ),
    "fingerprints with no number": (
        fingerprints(0, 2, "") + fingerprints(2, 0, ""),
        [("mismatch", [], [])],
    ),
    "a monitored barrier": (
        traceback("RuntimeError: [Rank 0]: Rank 2 failed to pass monitoredBarrier in 2000 ms", 0)
        + torchrun_fails({0: 1, 1: -15, 2: -15}),
        [("stall", [2], [])],
    ),
    "the network": (
        each((0, 1), NETWORK_ERROR.format) + torchrun_fails({1: -6, 0: -6}),
        [("hang", [], [])],
    ),
    "stacks": (
        each((0, 1, 3), lambda rank: py_spy(70 + rank, f"--rank {rank}", *IN_A_COLLECTIVE))
        + py_spy(72, "--rank 2", "wait (threading.py:3)", "main (train.py:118)"),
        [("stall", [2], [])],
    ),
    "an assert with no rank": (job_logs.DEVICE_ASSERT * 50, [("crash", [], [])]),
    "AddressSanitizer": (prefixed("[default1]:", job_logs.ADDRESS_ERROR), [("crash", [1], [])]),
    "the time limit": (
        "slurmstepd: error: *** JOB 5 ON n1 CANCELLED AT 2025-05-21T04:44 DUE TO TIME LIMIT ***\n"
        "srun: error: n1: tasks 0-3: Killed\n",
        [],
    ),
}


@pytest.mark.parametrize("case", LOGS)
def test_logs(tmp_path, case):
    text, expected = LOGS[case]
    (tmp_path / "job.log").write_text(text)
    assert errors(tmp_path) == expected


def test_a_stall_in_dumps(tmp_path):
    assert errors(save(tmp_path, stalled_job(first_id=5000))) == [("stall", [2], [])]


def test_a_log_tells_why_a_dump_is_missing(tmp_path):
    save(tmp_path, {rank: one for rank, one in stalled_job().items() if rank != 2})
    assert errors(tmp_path) == [("stall", [], [2])]
    (tmp_path / "job.log").write_text(traceback("KeyError: 1", 2) + timeout(0, 6))
    assert errors(tmp_path) == [("crash", [2], [])]


def active(first, last, world):
    """A dump of only the unfinished entries."""
    entries = [entry("all_reduce", seq, state="scheduled") for seq in range(first, last + 1)]
    return dump(entries, {"0": range(world)}, {0: (last, first - 1)}, first_id=first)


def test_every_rank_that_its_peers_have_overtaken_failed_first(tmp_path):
    """Rank 1 issued all that the others wait in, and is held up by nobody either."""
    dumps = {0: active(7, 9, 4), 1: active(4, 9, 4), 2: active(7, 9, 4), 3: active(4, 6, 4)}
    assert errors(save(tmp_path, dumps)) == [("stall", [1, 3], [])]


def test_collectives_that_an_abort_ended_overtake_nobody(tmp_path):
    dumps = {0: active(10, 9, 4), 1: active(10, 9, 4), 2: active(7, 9, 4), 3: active(7, 6, 4)}
    assert errors(save(tmp_path, dumps)) == [("stall", [3], [])]


def test_a_wait_for_a_send_leads_to_the_rank_that_holds_up_the_sender(tmp_path):
    groups = {"0": range(3), "1": [1, 2]}
    waiting = entry("all_reduce", 5, group="1", pg_id=1, state="scheduled")
    dumps = {
        0: dump(
            [entry("recv 0<-1", 0, p2p_seq_id=9, state="scheduled")], {"0": range(3)}, first_id=8
        ),
        1: dump([waiting], groups, {0: (8, 8), 1: (5, 4)}, first_id=20),
        2: dump([], groups, {0: (3, 3), 1: (4, 4)}),
    }
    (finding,) = rankscope.analyze(rankscope.load(save(tmp_path, dumps)))
    assert (finding.culprits, finding.victims) == ((2,), (0, 1))


@pytest.mark.parametrize("folder", ["flight/", "logs/"])
def test_the_public_samples(folder):
    cases = json.loads(shared("data/cases.json").read_text())
    chosen = [case for case in cases if case["path"].startswith(folder)]
    assert chosen
    for case in chosen:
        found = errors(shared(f"data/{case['path']}"))
        assert bool(found) == case["failed"], case["path"]
        for role, index in (("culprits", 1), ("suspects", 2)):
            named = sorted({rank for error in found for rank in error[index]})
            assert named == case.get(role, named), case["path"]
