"""A mismatch is still in the verdict when the ring has long overwritten it."""

import pytest
from support.jobs import record_ranks

from rankscope.core.dump.observations import add_observation
from rankscope.core.model.finding import Finding, Kind, as_json, locate
from rankscope.core.model.frames import Frame
from rankscope.core.model.lasting import Reported
from rankscope_flight_recorder.earlier import reports

JOB = """
import torch, torch.distributed as dist

def main(rank, world_size):
    lone, often, healthy = (dist.new_group() for _ in range(3))
    odd = lambda is_odd: dist.ReduceOp.MAX if is_odd else dist.ReduceOp.SUM
    for call in range(100):
        dist.all_reduce(torch.ones(4), odd(call == 0 or (call, rank) == (70, 1)), lone)
        if rank == 2 and call in (40, 41):
            dist.all_reduce(torch.ones(4), dist.ReduceOp.MIN, often)  # culprit
        else:
            dist.all_reduce(torch.ones(4), group=often)
    for call in range(270):
        sizes = [call % 7 + rank + peer for peer in range(3)]
        pieces = torch.ones(sum(sizes))
        dist.all_to_all_single(pieces.clone(), pieces, sizes, sizes, healthy)
        dist.gather(torch.ones(2), None if rank else [torch.ones(2)] * 3, 0, healthy)
        dist.broadcast(torch.ones(call + 1), call % 3, healthy)
        dist.all_reduce(torch.ones((2, 3) if rank else 6), group=healthy)
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    env = {"RANKSCOPE_DUMP_MIB": "2"}
    job = record_ranks(tmp_path_factory.mktemp("early"), JOB, "--detail", "off", ranks=3, env=env)
    assert job.status == 0, job.stderr
    return job


def mismatches(job):
    findings = [finding for finding in job.findings() if finding.kind == "mismatch"]
    return sorted(findings, key=lambda finding: finding.culprits)


def test_the_sums_name_the_rank_and_its_call_with_no_watcher(job, monkeypatch):
    monkeypatch.setattr(reports, "reported_mismatches", lambda run: [])
    run = job.load()
    assert len(set(run.ranks[0].collectives["group"])) == 1
    lone, often = mismatches(job)
    assert (lone.culprits, often.culprits) == ((1,), (2,))
    assert lone.summary == (
        "Rank 1 called all_reduce (max) on float32[4] "
        "where ranks 0,2 called all_reduce (sum) on float32[4]"
    )
    assert "collective 71" in lone.evidence[0] and "collective 41" in often.evidence[0]
    assert often.locations[0].line == job.line("# culprit")


def test_what_the_watcher_reported_stays_in_the_verdict(job):
    at = locate({0: (Frame("train.py", 7, "main"),)})
    reported = Finding(Kind.MISMATCH, "Rank 0 called from another line", 3, (0,), locations=at)
    add_observation(next(job.dumps.glob("*.rsdump")), Reported(finding=as_json(reported)))
    recalled = mismatches(job)[0]
    assert (recalled.summary, recalled.step, recalled.locations) == (reported.summary, 3, at)
    assert len(mismatches(job)) == 3
