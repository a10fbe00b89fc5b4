"""On a torch that we have not tested, native hooks wait for a self-test in another process."""

import subprocess

from support.jobs import run_script

import rankscope
from rankscope.core.capture import self_tests
from rankscope.core.model.collectives import State

JOB = """
import os, torch, torch.distributed as dist, rankscope
from rankscope.core.capture import self_tests
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
runs, really_run = [], self_tests.run_self_test

for version, self_test in (("9.0", really_run), ("9.1", lambda _: really_run("no_such_module"))):
    torch.__version__ = version
    self_tests.run_self_test = lambda module, **_: runs.append(version) or self_test(module)
    for _ in range(2):
        with rankscope.profile(version):
            dist.all_reduce(torch.ones(1))
dist.destroy_process_group()
print(runs)
"""


def test_it_runs_once_and_a_failure_leaves_the_python_sources(tmp_path):
    job = run_script(
        tmp_path, JOB, env={"XDG_CACHE_HOME": str(tmp_path), "RANKSCOPE_DISABLE": "watcher"}
    )
    assert job.stdout == "['9.0', '9.1']\n", job.stderr
    passed, failed = rankscope.load(tmp_path / "9.0"), rankscope.load(tmp_path / "9.1")
    assert passed.gaps == [] and passed.ranks[0].collectives["state"][0] == State.DONE
    assert failed.ranks[0].collectives["state"].tolist() == [State.ISSUED] * 2
    assert any("native hooks do not work on torch 9.1" in gap.text for gap in failed.gaps)


def test_a_self_test_that_hangs_delays_one_rank_and_a_later_job_tries_again(tmp_path, monkeypatch):
    runs = []

    def hang_once(command, timeout, **options):
        runs.append(command)
        if len(runs) == 1:
            raise subprocess.TimeoutExpired(command, timeout)
        return subprocess.CompletedProcess(command, 0)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(subprocess, "run", hang_once)
    for _ in range(8):
        assert "took over" in self_tests.cached_self_test("module", "installation")
    monkeypatch.setattr(self_tests, "_FAILURE_KEPT_S", 0)
    for _ in range(8):
        assert self_tests.cached_self_test("module", "installation") is None
    assert len(runs) == 2
