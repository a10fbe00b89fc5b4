"""A large job is judged from outlines and estimates. That finds what reading everything finds."""

import random
from pathlib import Path

import numpy as np
import pytest
from support import paced_runs
from support.effort import scaled
from support.large_jobs import CULPRIT, write_job
from support.paced_runs import PacedRun
from support.program_player import Player
from support.random_programs import random_program
from support.simulation import random_job

import rankscope
from rankscope.core.dump.dump_file import DumpFile
from rankscope.core.dump.recorded_process import RecordedProcess
from rankscope.core.model import outline, table_cache
from rankscope.core.model import run as run_module
from rankscope.core.model.collectives import Op
from rankscope.core.model.finding import as_json
from rankscope.core.model.process import Ending, Fate
from rankscope.core.model.saved_times import SavedTimes
from rankscope_flight_recorder.stragglers.screening import may_have_stragglers

RECORDED_FAULTS = Path(__file__).parents[1] / "contract" / "dumps" / "faults.tar.gz"
WORLD = 80
SHORT_RINGS = {"calls": 1200, "ring_capacity": 1024}


@pytest.fixture
def both_ways(monkeypatch):
    """Checks that the findings agree, and returns them with the run that counted as large."""

    def findings_of(load, most_ranks, tail_rows, cache_bytes):
        monkeypatch.setattr(run_module, "MOST_RANKS_READ_WHOLE", most_ranks)
        monkeypatch.setattr(outline, "TAIL_ROWS", tail_rows)
        monkeypatch.setattr(table_cache, "MOST_BYTES", cache_bytes)
        run = load()
        return [as_json(finding) for finding in rankscope.analyze(run)], run

    def compare(load):
        whole, _ = findings_of(load, 1 << 20, 1 << 20, 1 << 40)
        quick, run = findings_of(load, 0, 4, 0)
        assert quick == whole
        return quick, run

    return compare


@pytest.mark.parametrize("seed", scaled(range(1, 7), range(1, 100)))
def test_simulated_jobs(seed, both_ways, tmp_path):
    job, missing = random_job(seed, seed % 3)
    job.write(tmp_path, without=missing)
    both_ways(lambda: rankscope.load(tmp_path))


def test_random_programs(both_ways):
    with_findings = 0
    for seed in (seeds := range(scaled(40, 2000))):
        program = random_program(seed)
        findings, _ = both_ways(lambda: Player(program, seed).run(watchdog=seed % 3 == 0))  # noqa: B023
        with_findings += bool(findings)
    assert with_findings >= len(seeds) // 4


@pytest.mark.parametrize("attempt", range(1, 7))
def test_recorded_faults(attempt, both_ways):
    """A mismatch, a crash, a NaN, a race, drift and a leak."""
    findings, _ = both_ways(lambda: rankscope.load(RECORDED_FAULTS, attempt=attempt))
    assert findings[0]["culprits"] or findings[0]["suspects"]


def paced_job(seed):
    """Rank 2 may be slow by any amount, in any part of some steps, beside any kind of call."""
    chooser = random.Random(seed)
    on_device, style = chooser.random() < 0.4, chooser.choice(["blocking", "buckets", "early"])
    delay = chooser.choice([0, 0, 4, 8, 12, 20, 60])
    slow_part, since, every = (
        chooser.randrange(4),
        chooser.choice([0, 30]),
        chooser.choice([1, 1, 4]),
    )

    def program(rank, step):
        is_slow = rank == 2 and step >= since and step % every == 0
        if style == "early":  # it stays open for the whole step
            yield "post", Op.BROADCAST, 4
        for part in range(4):
            time = 15 + delay * (is_slow and part == slow_part)
            yield "kernel" if on_device else "work", time, 10 + part
            yield ("post", Op.ALL_REDUCE, 20) if style == "buckets" else (Op.ALL_REDUCE, 20)
        yield "wait", 21

    return PacedRun(4, 90, program, on_device=on_device, jitter=chooser.choice([0, 0.02])).run


def test_slow_ranks(both_ways):
    found = skipped = 0
    for seed in (seeds := range(scaled(16, 400))):
        findings, run = both_ways(lambda: paced_job(seed))  # noqa: B023
        found += any(finding["kind"] == "straggler" for finding in findings)
        skipped += not may_have_stragglers(run)
    assert min(found, skipped) >= len(seeds) // 8


@pytest.mark.parametrize(("on_device", "delay"), [(False, 8), (True, 12)])
def test_a_slow_rank_among_calls_that_overlap(on_device, delay, both_ways, monkeypatch):
    monkeypatch.setattr(paced_runs, "_TRANSFER", 40 * paced_runs.MS)
    work = "kernel" if on_device else "work"

    def program(rank, step):
        if on_device:
            yield "post", Op.BROADCAST, 4
        for part in range(4):
            yield work, 15 + delay * (rank == 2 and part == 1), 10 + part
            yield "post", Op.ALL_REDUCE, 20
        yield "wait", 21
        yield work, 3, 22

    jitter = 0.05 * on_device
    findings, _ = both_ways(
        lambda: PacedRun(8, 90, program, on_device=on_device, jitter=jitter).run
    )
    assert (findings[0]["kind"], findings[0]["culprits"]) == ("straggler", [2])


@pytest.mark.parametrize("is_disk_full", [False, True])
def test_a_ring_that_moves_while_it_is_read_blames_nobody_else(is_disk_full, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError

    monkeypatch.setattr(table_cache, "MOST_BYTES", 0)
    if is_disk_full:
        monkeypatch.setattr(SavedTimes, "save", refuse)
    folder = write_job(tmp_path / "job", WORLD, "straggler", calls=2400, ring_capacity=2048)
    run = rankscope.load(folder)
    for rank in run:
        rank.ending = Ending(Fate.RUNNING)
    assert may_have_stragglers(run)
    ring = RecordedProcess.at(folder / "3.rsdump").dump.sections["collectives"]
    with (folder / "3.rsdump").open("r+b") as file:
        file.seek(ring.described_at + 48)
        file.write((ring.head + 600).to_bytes(8, "little"))
    culprits = [rank for finding in rankscope.analyze(run) for rank in finding.culprits]
    assert culprits == ([] if is_disk_full else [CULPRIT])


@pytest.mark.parametrize("fault", [None, "stall", "mismatch", "straggler"])
def test_one_rank_among_many_is_found(fault, tmp_path, monkeypatch):
    monkeypatch.setattr(table_cache, "MOST_BYTES", 0)
    run = rankscope.load(write_job(tmp_path / "job", WORLD, fault, **SHORT_RINGS))
    reads, records = [], DumpFile.records

    def counted(dump, name, **required):
        reads.append(name)
        return records(dump, name, **required)

    monkeypatch.setattr(DumpFile, "records", counted)
    findings = [(finding.kind, finding.culprits) for finding in rankscope.analyze(run)]
    assert findings == ([(fault, (CULPRIT,))] if fault else [])
    if fault in (None, "stall"):
        assert WORLD <= reads.count("collectives") <= WORLD + 8


def test_a_table_that_is_read_again_keeps_its_rows_though_its_ring_has_moved(tmp_path, monkeypatch):
    monkeypatch.setattr(table_cache, "MOST_BYTES", 0)
    folder = write_job(tmp_path / "job", 2, "stall", **SHORT_RINGS)
    first, second = rankscope.load(folder)
    before = first.collectives
    assert len(second.collectives)  # which displaces the first
    later = write_job(tmp_path / "later", 2, **SHORT_RINGS) / "0.rsdump"
    content = bytearray(later.read_bytes())  # its last call has ended
    ring = RecordedProcess.at(later).dump.sections["collectives"]
    head_at = ring.described_at + 48
    content[head_at : head_at + 8] = (ring.head + 100).to_bytes(8, "little")
    (folder / "0.rsdump").write_bytes(content)

    after = first.collectives
    assert np.array_equal(after[100:], before[100:])
    assert np.array_equal(after["seq"], before["seq"]) and (after["end"][:100] == -1).all()
