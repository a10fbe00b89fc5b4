"""On a Python whose frames we do not read, all that needs no stack is still recorded."""

import sysconfig

import pytest
from support.jobs import record_ranks, record_script, run_script

from rankscope.core.model.collectives import Op, State

JOB = """
import threading
import torch, torch.distributed as dist

def main(rank, world):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(10):
        if (rank, step) == (1, 4):
            threading.Event().wait()
        model(torch.ones(2, 4)).sum().backward()
        optimizer.step()
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    pytest.importorskip("torch")
    options = ("--hang-after", "3", "--abort-on-hang", "--sanitize", "all")
    job = record_ranks(tmp_path_factory.mktemp("unknown"), JOB, *options)
    print(job.stderr)
    return job


def test_a_crash_has_its_line_from_the_traceback(tmp_path):
    source = """
    import rankscope
    with rankscope.profile("dumps") as recording, rankscope.span("work"):
        recording.step()
        {}["label"]  # fault
    """
    job = record_script(tmp_path, source)
    (finding,) = job.findings()
    assert (job.status, finding.kind, finding.step) == (1, "crash", 1)
    assert finding.locations[0].line == job.line("# fault")
    assert any("frames cannot be read" in gap.text for gap in job.load().gaps)


def test_a_hang_has_its_rank_and_step(job):
    (finding,) = job.findings()
    assert (job.status, finding.kind, finding.culprits, finding.step) == (124, "stall", (1,), 4)


def test_collectives_and_operators_are_recorded_without_stacks(job):
    run = job.load()
    rank = run.ranks[1]
    assert rank.collectives[["op", "state"]][-1].tolist() == (Op.ALL_REDUCE, State.DONE)
    assert (rank.operators["name"] == run.strings.find("aten::addmm")).sum() == 4
    assert not rank.collectives["stack"].any() and not rank.operators["stack"].any()


def test_the_verdict_says_that_only_stacks_are_missing(job):
    (gap,) = {one.text for one in job.load().gaps if " source " in one.text}
    assert "this interpreter's frames cannot be read" in gap


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="it always has a GIL")
def test_a_job_that_forbids_the_gil_runs_unrecorded(tmp_path):
    source = "import rankscope\nwith rankscope.profile('dumps'): print('trained')"
    job = run_script(tmp_path, source, env={"PYTHON_GIL": "0"})
    assert (job.status, job.stdout, job.dumps.exists()) == (0, "trained\n", False)
    assert "needs the GIL" in job.stderr
