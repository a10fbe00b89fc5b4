"""Real two-stream programs. They need an NVIDIA GPU: `make test-gpu`."""

import pytest
from support.jobs import run_script

PROGRAM = """
import rankscope, torch

with rankscope.profile("dumps", sanitize=["race"]):
    side = torch.cuda.Stream()
    values = torch.zeros(1 << 22, device="cuda")
    torch.cuda.synchronize()
    for step in range(3):
        values.add_(1)  # produce
        if {waits}:
            side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            total = values[1024:].sum()  # consume
        if {records}:
            values.record_stream(side)
        values = None
        values = torch.zeros(1 << 22, device="cuda")  # reuse
        torch.cuda.synchronize()
    print(total.item())
"""


def record(folder, *, waits, records):
    job = run_script(folder, PROGRAM.format(waits=waits, records=records))
    assert job.status == 0, job.stderr
    return job


def test_a_correct_program_has_no_race(tmp_path):
    job = record(tmp_path, waits=True, records=True)
    assert job.findings() == []
    assert not [gap for gap in job.findings("info") if "race source" in gap.summary]


@pytest.mark.parametrize(
    ("waits", "records", "later", "earlier"),
    [(False, True, "# consume", "# produce"), (True, False, "# reuse", "# consume")],
)
def test_a_racy_program_has_both_lines_named(tmp_path, waits, records, later, earlier):
    job = record(tmp_path, waits=waits, records=records)
    (finding,) = job.findings()
    assert finding.kind == "race"
    assert [one.line for one in finding.locations[:2]] == [job.line(later), job.line(earlier)]
