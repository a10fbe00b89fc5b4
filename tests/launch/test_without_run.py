"""A hanging job that was started by its own launcher: with `profile` in it, and from outside."""

import contextlib

import psutil
import pytest
from support.command_line import rankscope_cli
from support.live_jobs import live_job, watchers_of

JOB = """
import os, signal, torch, torch.distributed as dist, rankscope

def main(rank):
    os.environ["RANK"] = str(rank)
    dist.init_process_group("gloo", f"file://{__file__}.store", rank=rank, world_size=3)
    with rankscope.profile("dumps", hang_after=3):
        dist.barrier()
        if rank == 1:
            signal.pause()  # culprit
        dist.all_reduce(torch.ones(1))

torch.multiprocessing.start_processes(main, nprocs=3, start_method="fork")
"""
CULPRIT = "job.py:10 in main"


@pytest.fixture(scope="module")
def hanging(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hanging")
    with live_job(folder, JOB) as job:
        verdict = next(line for line in job.stderr if CULPRIT in line)
        yield job, folder, verdict
        for process in psutil.Process(job.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                process.kill()
        job.communicate()  # the pipe closes only once the watcher has left too


def test_the_hosts_one_watcher_prints_the_verdict_and_kills_nothing(hanging):
    job, folder, verdict = hanging
    assert verdict.startswith("STALL") and "rank 1" in verdict
    assert len(watchers_of(folder / "dumps")) == 1 and job.poll() is None


def test_analyze_reads_the_running_job(hanging):
    finding = rankscope_cli("analyze", hanging[1] / "dumps", "--json").json()["findings"][0]
    assert (finding["kind"], finding["culprits"], finding["victims"]) == ("stall", [1], [0, 2])


def test_stacks_groups_the_ranks_and_points_at_the_odd_one(hanging):
    reply = rankscope_cli("stacks", hanging[0].pid)
    if "refused ptrace" in reply.stderr:
        pytest.skip("this machine does not allow ptrace")
    assert reply.status == 1 and f"rank 1 is stuck at {CULPRIT}" in reply.stdout
    assert reply.stdout.count("<- the odd one") == 1 and "ranks 0,2 (process" in reply.stdout
