"""Each job here runs on a real GPU. `tests/hardware/run` starts them."""

import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from support.jobs import job_environment

import rankscope
from rankscope.core.model.collectives import State
from rankscope.core.model.frames import user_frame
from rankscope.core.model.tables import DeviceKind, TimeFlag

JOBS = Path(__file__).with_name("gpu_jobs.py")
JOB_LIMIT_S = 90


def run_job(folder, name, **env):
    assert torch.cuda.is_available(), "there is no GPU"
    done = subprocess.run(
        [sys.executable, JOBS, name],
        cwd=folder,
        env=job_environment(**env),
        capture_output=True,
        text=True,
        timeout=JOB_LIMIT_S,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


class Recorded:
    def __init__(self, folder):
        self.run = rankscope.load(folder)
        self.rank = self.run.ranks[0]
        events = self.rank.device_events
        self.kernels = events[events["kind"] == DeviceKind.KERNEL]
        self.names = Counter(self.run.strings[name] for name in self.kernels["name"])
        self.gaps = [gap.text for gap in self.run.gaps]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("gpu")


@pytest.fixture(scope="module")
def tracing(folder):
    return run_job(folder, "tracing")


def test_kernel_names_and_counts_equal_torch_profilers(folder, tracing):
    ours = Recorded(folder / "alone")
    assert ours.names == tracing["kernels"] != {}, ours.gaps
    assert not ours.kernels["flags"].any()


def test_kernels_have_their_line_and_module(folder, tracing):
    ours = Recorded(folder / "alone")
    launches = ours.rank.operators[ours.kernels["launch"]]
    assert (ours.kernels["launch"] >= 0).all()
    assert {user_frame(ours.run.stacks[one]).file_name for one in launches["stack"]} == {JOBS.name}
    assert "Sequential.0" in {ours.run.strings[one] for one in launches["module"]}


def test_each_sampled_step_has_all_of_its_kernels(folder, tracing):
    per_step = sum(tracing["kernels"].values())
    steps = Counter(Recorded(folder / "sampled").kernels["step"].tolist())
    assert steps == dict.fromkeys([0, 1, 2, 3, 6, 11, 18, 27, 38, 51], per_step)


def test_tracing_resumes_after_torch_profiler(folder, tracing):
    ours = Recorded(folder / "shared")
    assert ours.names == {name: 2 * count for name, count in tracing["kernels"].items()}
    assert not ours.kernels["flags"].any()
    before, after = np.split(ours.kernels["end"] - ours.kernels["start"], 2)
    assert 0.67 < after.sum() / before.sum() < 1.5  # torch.profiler changes the clock's unit


def test_a_forked_child_does_no_harm(folder, tracing):
    assert Recorded(folder / "forked").names == tracing["kernels"]


def test_a_long_run_of_graphs_keeps_its_times_and_its_memory(folder, tracing):
    ours = Recorded(folder / "graphs")
    print(f"{tracing['graph_kernels']:,} kernels, {tracing['graph_leak']:,} bytes of GPU memory")
    assert len(ours.kernels) > 10_000 and ours.kernels["graph"].all()
    assert not (ours.kernels["flags"] & TimeFlag.UNTIMED).any(), ours.gaps
    assert tracing["graph_leak"] < 64 << 20


def test_a_spinning_kernel_is_fetched_while_it_spins(folder):
    assert run_job(folder, "spinning") == {"seen_while_spinning": True}


def test_a_device_side_assert_names_the_launch(folder):
    line = run_job(folder, "asserting")["line"]
    (crash,) = [one for one in rankscope.analyze(rankscope.load(folder / "asserting"))
                if one.kind == "crash"]  # fmt: skip
    assert any(f"{JOBS.name}:{line} " in one and one.startswith("  ") for one in crash.evidence)


def test_a_leak_and_running_out_of_memory_name_the_line(folder):
    line = run_job(folder, "leaking")["line"]
    findings = {one.kind: one for one in rankscope.analyze(rankscope.load(folder / "leaking"))}
    assert findings["leak"].locations[0].line == line
    assert any(
        f"{JOBS.name}:{line} " in one and "blocks" in one for one in findings["crash"].evidence
    )


def test_the_counters_follow_a_collective_behind_a_spinning_kernel(folder):
    seen = run_job(folder, "counters")
    assert seen == {"behind": [State.DONE, State.UNFINISHED], "after": [State.DONE] * 2}


def test_the_plugin_tells_started_from_queued_in_a_hang(folder):
    if torch.cuda.device_count() < 2 and torch.cuda.nccl.version() < (2, 30):
        pytest.skip("two ranks need two GPUs, or NCCL 2.30 to share one")
    seen = run_job(folder, "plugin", RANKSCOPE_NCCL_PLUGIN="1", NCCL_MULTI_RANK_GPU_ENABLE="1")
    assert seen["hung"] == [State.DONE, State.STARTED, State.QUEUED]
    assert seen["after"] == [State.DONE] * 3
    assert seen["timed"]


def test_the_default_costs_little(folder):
    ratios = run_job(folder, "overhead")
    print(torch.cuda.get_device_name(), ratios)
    assert ratios["sampled"] < 1.02
    assert ratios["afterwards"] < 1.02
