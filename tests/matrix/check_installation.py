"""What tests/matrix/run asks of a fresh installation, on a machine with or without a GPU."""

import subprocess
import sys

from support.jobs import job_environment

from rankscope import catalog
from rankscope.core.capture.self_tests import cached_self_test

NEED_A_GPU = {"cuda_memory", "cupti", "nccl", "nccl_plugin"}


def test_doctor_finds_every_source_working_or_says_why_not():
    command = [sys.executable, "-m", "rankscope", "doctor"]
    done = subprocess.run(command, capture_output=True, text=True, env=job_environment())
    print(done.stdout)
    assert (done.returncode, done.stderr) == (0, "")
    rows = [line.split(None, 2) for line in done.stdout.splitlines()[2:] if line[0] != " "]
    assert {name for _, name, _ in rows} >= {source.name for source in catalog.sources()}
    off = {name: reason for state, name, reason in rows if state != "ok"}
    assert off.keys() <= NEED_A_GPU
    assert not any("Error(" in reason for reason in off.values())


def test_the_self_test_that_admits_a_neighbouring_release_passes(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cached_self_test("rankscope.self_test", "") is None
