"""On simulated jobs of 2 to 512 ranks, no innocent rank is blamed and no healthy job alarms."""

import pytest
from support.effort import scaled
from support.simulation import FAULTS, Fault, Simulation, random_job

import rankscope

SEEDS = scaled(range(1, 17), range(100))
"""Every hundredth job has 512 ranks."""


def alarms(job, folder, missing=()):
    run = rankscope.load(job.write(folder, without=missing))
    assert sorted(run.ranks) == [number for number in range(job.world) if number not in missing]
    return [finding for finding in rankscope.analyze(run) if finding.severity != "info"]


@pytest.mark.parametrize("seed", SEEDS[::4])
def test_a_healthy_job_has_no_finding(seed, tmp_path):
    job, missing = random_job(seed, 0)
    assert alarms(job, tmp_path, missing) == []


@pytest.mark.parametrize("fault_count", [1, 2])
@pytest.mark.parametrize("seed", SEEDS)
def test_no_innocent_rank_is_a_culprit(seed, fault_count, tmp_path):
    job, missing = random_job(seed, fault_count)
    findings = alarms(job, tmp_path, missing)
    culprits = {rank for finding in findings for rank in finding.culprits}
    assert culprits <= {fault.rank for fault in job.faults}, (job, missing, findings)
    assert sum(finding.severity == "error" for finding in findings) <= fault_count
    if not missing and not job.has_finished:
        suspects = {rank for finding in findings for rank in finding.suspects}
        assert (culprits | suspects) & {fault.rank for fault in job.faults}, (job, findings)


KINDS = {
    "stall": "stall", "raise": "crash", "segfault": "crash", "kill": "crash", "exit": "crash",
    "op": "mismatch", "dtype": "mismatch", "shape": "mismatch", "reduce_op": "mismatch",
    "skip": "deadlock", "swap": "deadlock", "slow": "straggler",
}  # fmt: skip


@pytest.mark.parametrize("sizes", scaled([(2, 3, 2)], [(2, 1, 2), (2, 3, 2), (4, 2, 3)]))
@pytest.mark.parametrize("kind", FAULTS)
def test_each_fault_is_pinned_on_its_rank(kind, sizes, tmp_path):
    job = Simulation(*sizes, steps=20, faults=(Fault(kind, 3, 6, -2),))
    (finding,) = alarms(job, tmp_path)
    assert (finding.kind, finding.culprits, finding.step) == (KINDS[kind], (3,), 6)
