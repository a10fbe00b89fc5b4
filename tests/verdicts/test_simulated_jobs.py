"""On simulated jobs of 2 to 512 ranks, no innocent rank is blamed and no healthy job alarms."""

import random

import pytest
from support.effort import scaled
from support.simulation import FAULTS, MILLISECOND, Fault, Simulation

import rankscope

SEEDS = scaled(range(1, 17), range(100))
"""Every hundredth job has 512 ranks."""


def random_job(seed, fault_count):
    chooser = random.Random(f"{seed} {fault_count}")
    largest = 512 if seed % 100 == 0 else 64 if seed % 10 == 0 else 16
    while True:
        sizes = (
            chooser.choice([1, 1, 2, 4, 8]),
            chooser.choice([1, 1, 2, 3, 4]),
            chooser.choice([1, 2, 3, 4, 8, 16]),
        )
        world = sizes[0] * sizes[1] * sizes[2]
        if 2 <= world <= largest and (largest < 512 or world == 512):
            break
    faults = tuple(
        Fault(chooser.choice(FAULTS), rank, chooser.randint(4, 9), chooser.randrange(8))
        for rank in chooser.sample(range(world), fault_count)
    )
    errors = {
        host: (chooser.randint(-5000, 5000) * MILLISECOND, chooser.uniform(-50e-6, 50e-6))
        for host in range(64)
    }
    job = Simulation(
        *sizes,
        steps=20,
        faults=faults,
        seed=seed,
        ring_capacity=chooser.choice([(200, 200), (24, 90)]),
        clock_errors=errors,
        connections_break=chooser.random() < 0.5,
        hides_errors=seed % 3 == 1,
    )
    missing = chooser.sample(range(world), chooser.choice([0, 0, 1, world // 4]))
    return job, missing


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
