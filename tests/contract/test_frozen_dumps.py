"""Dumps of format 1, made by record_dumps.py. If one fails, fix the reader, not the dump."""

from pathlib import Path

import pytest
from support.command_line import rankscope_cli

import rankscope
from rankscope.core.dump.other_attempt import OtherAttempt

DUMPS = Path(__file__).with_name("dumps")

# The input and its attempt; then the first finding's kind, step, culprits, function and line.
VERDICTS = [
    ("stall", None, ("stall", 30, (1,), "load_batch", 11)),
    ("faults.tar.gz", 1, ("mismatch", 5, (), "mismatch", 24)),  # a tie, so both are suspects
    ("faults.tar.gz", 2, ("crash", 5, (1,), "crash", 41)),
    ("faults.tar.gz", 3, ("nan", 5, (1,), "nan", 28)),
    ("faults.tar.gz", 4, ("race", 5, (1,), "race", 16)),
    ("faults.tar.gz", 5, ("drift", 1020, (1,), "drift", 32)),
    ("faults.tar.gz", 6, ("leak", 1, (1,), "leak", 36)),
    ("gpu_kernels", None, ("crash", 20, (0,), "<module>", 84)),
    ("gpu_memory", None, ("crash", 43, (0,), "allocate", 16)),
]
# What did happen to these jobs: py-spy paused a rank, and some kernels never ended.
TRUE_GAPS = {"stall": "stopped for 2 s", "gpu_kernels": "GPU events with no time"}


@pytest.mark.parametrize(("name", "attempt", "expected"), VERDICTS)
def test_it_opens_whole_and_gives_its_verdict(name, attempt, expected, tmp_path):
    run = rankscope.load(DUMPS / name, attempt=attempt)
    first = rankscope.analyze(run)[0]
    where = first.locations[0]
    assert (first.kind, first.step, first.culprits, where.function, where.line) == expected
    assert [one["rank"] for one in rankscope.summary(run)["ranks"]] == list(range(run.world_size))
    rankscope.export(run, tmp_path / "trace.pftrace")
    assert len({gap.text for gap in run.gaps}) == (name in TRUE_GAPS)
    assert all(TRUE_GAPS[name] in gap.text for gap in run.gaps)
    assert len(run.facts.of(OtherAttempt)) == (5 if attempt else 0)


def test_the_command_line_opens_the_archive():
    reply = rankscope_cli("analyze", DUMPS / "faults.tar.gz", "--attempt", "3")
    assert reply.status == 1 and reply.stdout.startswith("NAN at step 5")
