"""Real jobs in which the last symptom is far from the first cause."""

import os
import sys

import pytest
from support.command_line import rankscope_cli
from support.jobs import RANKS_SCRIPT, record_ranks, started, under_run, write_script
from support.real_faults import HANG, check

import rankscope

IMPORTS = """
import contextlib, fcntl, glob, os, signal, socket, sys, threading, time
import torch, torch.distributed as dist
"""


def record(folder, source, *options, ranks=2):
    return record_ranks(folder, IMPORTS + source, *(options or HANG), ranks=ranks)


@pytest.fixture(scope="module")
def skipped_batch(tmp_path_factory):
    source = """
class BadSample(ValueError):
    pass

def decode(rank, batch):
    if (rank, batch) == (1, 4):
        raise BadSample("truncated")  # culprit

def main(rank, world):
    weight = torch.nn.Parameter(torch.ones(4))
    optimizer = torch.optim.SGD([weight], lr=0.1)
    for batch in range(9):
        with contextlib.suppress(KeyError):
            {}["on every rank"]
        try:
            decode(rank, batch)
        except BadSample:
            continue
        dist.all_reduce(weight.data)
        optimizer.step()
    if rank == 1:
        dist.barrier()
"""
    return record(tmp_path_factory.mktemp("skipped"), source, ranks=3)


def test_a_swallowed_error_is_the_cause_of_the_mismatch_that_follows(skipped_batch):
    assert "caught BadSample" in check(skipped_batch, "mismatch", (1,), 4).summary


def test_deleting_the_script_changes_no_finding(skipped_batch):
    def essentials():
        findings = rankscope.analyze(skipped_batch.load())
        return [
            (finding.kind, finding.culprits, finding.suspects, finding.victims, finding.step)
            for finding in findings
        ]

    source, before = skipped_batch.script.read_bytes(), essentials()
    assert "dist.barrier()" in rankscope_cli("analyze", skipped_batch.dumps).stdout
    skipped_batch.script.unlink()
    try:
        assert "dist.barrier()" not in rankscope_cli("analyze", skipped_batch.dumps).stdout
        assert essentials() == before != []
    finally:
        skipped_batch.script.write_bytes(source)


WAITS = {
    "tcp": (
        "end = socket.create_server(('127.0.0.1', 0)); place = end.getsockname()",
        "socket.create_connection(place).recv(1)",
    ),
    "unix": (
        "end = socket.create_server(place := 'socket', family=socket.AF_UNIX)",
        "end = socket.socket(socket.AF_UNIX); end.connect(place); end.recv(1)",
    ),
    "fifo": ("os.mkfifo(place := 'fifo')", "open(place).read()"),
    "flock": (
        "fcntl.flock(end := open(place := 'lock', 'w'), fcntl.LOCK_EX)",
        "fcntl.flock(open(place), fcntl.LOCK_EX)",
    ),
}  # fmt: skip


@pytest.mark.parametrize("way", WAITS)
def test_a_wait_is_followed_to_the_rank_at_its_other_end(tmp_path, way):
    offer, wait = WAITS[way]
    source = f"""
def main(rank, world):
    pair, place = dist.new_group([0, 1]), None
    if rank == 2:
        {offer}
    dist.broadcast_object_list(places := [place], 2)
    (place,) = places
    if rank == 2:
        held = open(place, "w") if place == "fifo" else place == "socket" and end.accept()
        signal.pause()  # culprit
    if rank == 1:
        {wait}
    dist.barrier(pair)
"""
    job = record(tmp_path, source, "--hang-after", "5", "--abort-on-hang", ranks=3)
    assert check(job, "stall", (2,)).victims == (0, 1)


def test_a_call_that_torch_refused_hides_no_later_stall(tmp_path):
    source = """
def main(rank, world):
    if rank == 0:
        with contextlib.suppress(Exception):
            dist.all_reduce_coalesced([])
    dist.barrier()
    if rank == 1:
        signal.pause()  # culprit
    dist.barrier()
"""
    check(record(tmp_path, source), "stall", (1,))


def test_a_killed_worker_is_shown_at_its_loop(tmp_path):
    source = """
def collate(batch):
    if (dist.get_rank(), batch) == (1, [3]):
        os.kill(os.getpid(), signal.SIGKILL)

def main(rank, world):
    for _ in torch.utils.data.DataLoader(range(9), num_workers=1, collate_fn=collate):  # culprit
        dist.barrier()
"""
    job = record(tmp_path, source, "--hang-after", "600")
    assert "lost a DataLoader worker" in check(job, "crash", (1,)).summary


def test_a_stale_build_lock_is_no_compiling(tmp_path):
    source = """
from torch.utils import cpp_extension
def main(rank, world):
    dist.barrier()
    if rank == 1:
        os.mkdir("build")
        open("build/lock", "w").close()
        cpp_extension.load_inline("fused", "", build_directory="build")  # culprit
    dist.barrier()
"""
    job = record(tmp_path, source)
    assert check(job, "stall", (1,)) and job.status == 124


def test_a_rank_that_is_left_alone_has_its_native_stack_shown_and_is_no_fault(tmp_path):
    source = """
def main(rank, world):
    dist.barrier()
    if rank == 1:
        os.close(os.open("go", os.O_RDONLY))  # alone
"""
    os.mkfifo(tmp_path / "go")
    script = write_script(tmp_path, IMPORTS + source)
    launcher = write_script(tmp_path, RANKS_SCRIPT, "launcher.py")
    with started(under_run([sys.executable, launcher, 2, script], *HANG), tmp_path) as job:
        said = ""
        while "stop your threads" not in said:
            said += (line := job.stderr.readline())
            assert line, said
        (tmp_path / "go").write_text("")
        assert job.wait() == 0
    assert "Rank 1 is left alone" in said and " in main" in said
    assert "in open" in said or "refused ptrace" in said
    findings = rankscope.analyze(rankscope.load(tmp_path / "dumps"))
    assert {finding.severity for finding in findings} <= {"info"}


def test_ctrl_c_that_a_rank_answers_with_a_clean_exit_convicts_nobody(tmp_path):
    source = """
def main(rank, world):
    dist.barrier()
    if rank == 1:
        signal.raise_signal(signal.SIGINT)  # torch's launcher catches it, and exits with 0
    dist.barrier()
"""
    job = record(tmp_path, source, "--hang-after", "600")
    assert job.findings() == [] and job.load().ranks[1].ending.error_type == "KeyboardInterrupt"
