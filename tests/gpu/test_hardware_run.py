"""The hardware run, rehearsed without a GPU, so that a GPU's minutes go to the real checks."""

import subprocess
import sys
import tarfile

import pytest
from hardware import default_checks, runner
from hardware.recording import JOBS, Check
from support.samples import ROOT

CHECKS = [check.name for part in runner.PARTS.values() for check in part]


def table_of(folder, part):
    rows = [line.split(" | ") for line in (folder / f"{part}.md").read_text().splitlines()[4:]]
    return {name.removeprefix("| "): (state, detail) for name, state, _, detail in rows}


def test_without_a_gpu_it_fails(tmp_path):
    (tmp_path / "torch.py").write_text(
        "import types\n__version__ = '9'\ncuda = types.SimpleNamespace(is_available=bool)"
    )
    environment = {"PATH": "/usr/bin:/bin", "PYTHON": sys.executable, "PYTHONPATH": str(tmp_path)}
    done = subprocess.run([ROOT / "tests/hardware/run"], env=environment, capture_output=True)
    assert done.returncode == 1 and b"need an NVIDIA GPU" in done.stderr


def test_it_goes_on_past_a_failure_and_keeps_the_dumps(tmp_path, monkeypatch):
    script = tmp_path / "broken.py"
    script.write_text("raise SystemExit(3)")
    checks = [
        Check("broken", script, judge=None, options=None, needs_gpu=True),
        Check("messages", JOBS / "defaults.py", default_checks.messages, ranks=2),
    ]
    monkeypatch.setitem(runner.PARTS, "defaults", checks)
    assert runner.main(["defaults", "--rehearse", "--results", str(tmp_path)]) == 1
    table = table_of(tmp_path, "defaults")
    assert (table["broken"][0], table["messages"][0]) == ("FAILED", "ok"), table
    with (
        tarfile.open(tmp_path / "defaults.tar") as results,
        tarfile.open(fileobj=results.extractfile("messages.tar.gz")) as packed,
    ):
        names = packed.getnames()
    assert "messages/output.log" in names and any(name.endswith(".rsdump") for name in names)


def test_a_check_that_there_is_no_time_for_is_a_failure(tmp_path, monkeypatch):
    monkeypatch.setenv("HARDWARE_RUN_BEGAN", "1")
    monkeypatch.setattr(runner, "describe_machine", lambda _: "")
    assert runner.main(["verdicts", "--results", str(tmp_path)]) == 1
    table = table_of(tmp_path, "verdicts")
    assert len(table) == 13 and all("not run" in detail for _, detail in table.values())


@pytest.mark.full
@pytest.mark.parametrize("name", CHECKS)
def test_each_check_runs_on_the_stand_ins(name, tmp_path):
    assert runner.main(["--only", name, "--rehearse", "--results", str(tmp_path)]) == 0
