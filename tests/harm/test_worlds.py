"""One process is one rank of one attempt, whatever groups it and its helpers make."""

import multiprocessing
import os

import pytest
from support.jobs import record_ranks

from rankscope.core.dump.other_attempt import OtherAttempt
from rankscope.core.model.collectives import Op
from rankscope.watch.workers import workers_of

JOIN = """
import multiprocessing, os, torch, torch.distributed as dist
INITIALISE = False

def join(name, rank, world_size):
    url = f"file://{os.getcwd()}/{name}"
    dist.init_process_group("gloo", url, rank=rank, world_size=world_size)
    for _ in range(3):
        dist.all_reduce(torch.ones(1))
"""


def test_renumbered_ranks_go_by_their_last_number_in_every_world(tmp_path):
    source = """
def main(rank, world_size):
    join("first", (rank + 1) % 3, 3)
    pair = dist.new_group([0, 1])
    if dist.get_rank() < 2:
        dist.broadcast(torch.ones(1), 0, pair)
    dist.destroy_process_group()
    join("second", rank, 3)
    print(rank, os.getpid(), flush=True)
    dist.barrier()
"""
    job = record_ranks(tmp_path, JOIN + source, ranks=3)
    run = job.load()
    assert job.status == 0 and not job.findings() and not run.facts.of(OtherAttempt)
    assert sorted(job.stdout.splitlines()) == [f"{rank.number} {rank.process.pid}" for rank in run]
    rows = run.ranks[0].collectives
    (broadcast,) = rows[rows["op"] == Op.BROADCAST]
    assert (run.groups[broadcast["group"]].members, broadcast["peer"]) == ((2, 0), 2)


def test_a_world_that_shrinks_or_is_left_half_way_is_still_one_attempt(tmp_path):
    source = """
def main(rank, world_size):
    join("first", rank, 3)
    dist.destroy_process_group()
    join(f"alone{rank}", 0, 1)
    dist.destroy_process_group()
    if rank:
        join("second", rank - 1, 2)
        dist.destroy_process_group()
    if rank == 1:  # on its way into a third world, where it has rank 2's number
        from datetime import timedelta
        try:
            dist.init_process_group("gloo", f"file://{os.getcwd()}/third", timedelta(0, 0.1), 3, 2)
        except RuntimeError:
            pass
"""
    job = record_ranks(tmp_path, JOIN + source, ranks=3)
    run = job.load()
    assert job.status == 0 and not run.facts.of(OtherAttempt)
    assert [len(rank.collectives) for rank in run] == [6, 9, 9]
    assert [run.groups[group].members for group in run.ranks[2].collectives["group"][::3]] == [
        (0, 1, 2),
        (2,),
        (1, 2),
    ]


def test_a_group_of_the_ranks_helpers_does_not_hide_a_later_crash(tmp_path):
    source = """
def helper(rank):
    dist.distributed_c10d._world.default_pg = None
    join("helpers", rank, 2)
    os._exit(0)

def main(rank, world_size):
    join("ranks", rank, 2)
    if not (child := os.fork()):
        helper(rank)
    os.waitpid(child, 0)
    dist.barrier()
    assert rank == 0  # culprit
    dist.barrier()
"""
    job = record_ranks(tmp_path, JOIN + source)
    (finding,) = job.findings()
    assert (finding.kind, finding.culprits) == ("crash", (1,)) and "CRASH" in job.stderr
    assert len(list(job.dumps.glob("*.rsdump"))) == 4 and not job.load().facts.of(OtherAttempt)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_workers_are_found_however_they_were_started(method):
    context = multiprocessing.get_context(method)
    before = set(workers_of(os.getpid()))
    ours, theirs = context.Pipe()
    worker = context.Process(target=theirs.recv)
    worker.start()
    try:
        assert set(workers_of(os.getpid())) - before == {worker.pid}
    finally:
        ours.send(None)
        worker.join()
