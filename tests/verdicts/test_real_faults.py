"""Real gloo jobs with faults in them, under `rankscope run`."""

import json
import os

import psutil
import pytest
from support.jobs import record_ranks
from support.real_faults import HANG, check
from support.samples import skip_outside_ci

from rankscope.core.model.process import Fate

TRAINING = """
import ctypes, gc, os, signal, sys, threading, time
import torch, torch.distributed as dist

def train(each_step, steps=10):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(steps):
        each_step(step)
        model(torch.ones(2, 4)).sum().backward()
        optimizer.step()
    dist.barrier()  # after the loop
"""


def record(folder, source, *options, ranks=2, env=None):
    return record_ranks(folder, TRAINING + source, *options, ranks=ranks, env=env)


def test_a_stall_under_the_gil_is_named_hooked_and_aborted(tmp_path):
    source = """
def main(rank, world):
    def each_step(step):
        if (rank, step) == (1, 4):
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            ctypes.PyDLL(None).pause()  # culprit
    train(each_step)
"""
    job = record(tmp_path, source, *HANG, "--on-hang", 'cp "$RANKSCOPE_VERDICT" hooked.json')
    finding = check(job, "stall", (1,), step=4)
    assert (job.status, finding.victims) == (124, (0,))
    assert json.loads((tmp_path / "hooked.json").read_text())["findings"][0]["culprits"] == [1]
    assert not any(psutil.pid_exists(rank.process.pid) for rank in job.load())


def test_a_stuck_rank_with_an_async_call_open_is_a_stall_and_no_deadlock(tmp_path):
    source = """
def main(rank, world):
    if rank == 1:
        pending = dist.irecv(torch.ones(1), src=0)
    def each_step(step):
        if (rank, step) == (1, 3):
            threading.Event().wait()  # culprit
    train(each_step)
"""
    check(record(tmp_path, source, *HANG), "stall", (1,), step=3)


def test_a_rank_that_never_initialises_is_named(tmp_path):
    source = """
INITIALISE = False
def main(rank, world):
    if rank == 2:
        signal.pause()  # culprit
    dist.init_process_group("gloo", f"file://{__file__}.store", rank=rank, world_size=world)
"""
    finding = check(record(tmp_path, source, *HANG, ranks=3), "stall", (2,))
    assert "never reached init_process_group" in finding.summary


def test_history_decides_a_deadlock_of_two(tmp_path):
    source = """
def main(rank, world):
    for step in range(8):
        if rank == 0 and step != 5:
            dist.send(torch.ones(1), 1)
        if rank == 0:
            dist.recv(torch.ones(1), 1)  # culprit
        else:
            dist.recv(torch.ones(1), 0)
            dist.send(torch.ones(1), 0)
"""
    finding = check(record(tmp_path, source, *HANG), "deadlock", (0,))
    assert "cycle: 0 -> 1 -> 0" in finding.evidence


def test_a_rank_with_fewer_batches_is_told_as_that(tmp_path):
    source = "def main(rank, world):\n    train(lambda step: None, 6 - rank)"
    finding = check(record(tmp_path, source, *HANG), "mismatch", (1,), 5, "# after the loop")
    assert "rank 1 ran 5 steps, the others are in their 6th" in finding.summary


def test_a_barrier_in_finally_does_not_hide_the_exception(tmp_path):
    source = """
def main(rank, world):
    try:
        train(lambda step: 1 / ((rank, step) != (2, 4)))  # culprit
    finally:
        dist.barrier()
"""
    finding = check(record(tmp_path, source, *HANG, ranks=3), "mismatch", (2,))
    assert "while handling ZeroDivisionError" in finding.summary


@pytest.mark.parametrize(
    ("failure", "words", "line"),
    [
        ("{}['label']", "raised KeyError: 'label'", "# culprit"),
        ("ctypes.string_at(0)", "died of SIGSEGV", "# culprit"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "as by SIGKILL", None),
        ("sys.exit(0)", "exited early: rank 1 ran 4 steps", "# culprit"),
    ],
)
def test_the_first_to_fail_is_the_one_crash(tmp_path, failure, words, line):
    source = f"""
def main(rank, world):
    def each_step(step):
        if (rank, step) == (1, 4):
            {failure}  # culprit
    train(each_step)
"""
    job = record(tmp_path, source, *HANG, ranks=3)
    assert words in check(job, "crash", (1,), 4, line).summary


def test_a_straggler_is_named_with_its_line_and_first_step(tmp_path):
    source = """
def main(rank, world):
    def each_step(step):
        if rank == 1 and step >= 8:
            time.sleep(0.25)  # culprit
    train(each_step, 20)
"""
    job = record(tmp_path, source)
    assert abs(check(job, "straggler", (1,), severity="warning").step - 8) <= 2


def test_a_wait_that_ends_is_a_pause_and_nothing_is_killed(tmp_path):
    source = """
import glob
def main(rank, world):
    def each_step(step):
        if (rank, step) == (0, 4):
            while not glob.glob("dumps/verdict-*"): time.sleep(0.2)  # checkpoint
    train(each_step)
"""
    job = record(tmp_path, source, "--hang-after", "2")
    (pause,) = [one for one in job.findings("info") if one.kind == "pause" and one.step == 4]
    assert (job.status, job.findings(), pause.victims) == (0, [], (1,))
    assert pause.locations[0].line == job.line("# checkpoint")
    assert "STALL at step 4" in job.stderr


def test_abort_spares_a_rank_that_is_importing(tmp_path):
    (tmp_path / "slow_module.py").write_text(
        "import glob, time\nwhile not glob.glob('dumps/verdict-*'): time.sleep(0.2)\n"
    )
    source = """
def main(rank, world):
    if rank == 1:
        import slow_module
    train(lambda step: None)
"""
    job = record(tmp_path, source, *HANG)
    assert job.status == 0 and "rank 1 is still importing, so the job goes on" in job.stderr
    assert {rank.ending.fate for rank in job.load()} == {Fate.EXITED}


def test_a_stall_in_a_data_loader_shows_the_workers_line(tmp_path):
    source = """
class Clips(torch.utils.data.Dataset):
    def __len__(self):
        return 10
    def __getitem__(self, index):
        if (dist.get_rank(), index) == (1, 5):
            signal.pause()  # in the worker
        return index

def main(rank, world):
    for _ in torch.utils.data.DataLoader(Clips(), num_workers=1):  # culprit
        dist.barrier()
"""
    job = record(tmp_path, source, "--hang-after", "6", "--abort-on-hang")
    finding = check(job, "stall", (1,))
    assert len(os.listdir(job.dumps)) - len(list(job.dumps.glob("verdict-*"))) == 2
    if any("refused ptrace" in line for line in finding.evidence):
        skip_outside_ci("py-spy was refused ptrace")
    assert finding.locations[1].line == job.line("# in the worker")
