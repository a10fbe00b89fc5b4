"""What worked with a release works today. record_release.py made each archive in releases/.

0.1.0 is commit 327eb02. If a test here fails, fix the product, not the archive.
"""

import json
import shutil
import socket
from pathlib import Path

import pytest
from support.command_line import rankscope_cli
from support.jobs import record_ranks, record_script, run_script

import rankscope
from rankscope.core.model import tables

HERE = Path(__file__).parent
# For each example, its one finding: kind, culprits and line.
FINDINGS = {"hang": [("stall", (1,), 20)], "leak": [("leak", (0,), 17)], "profiled_loop": []}

AS_TORCHRUN_WOULD = """
import runpy
INITIALISE = False

def main(rank, world_size):
    runpy.run_path({script!r}, run_name="__main__")
"""


@pytest.fixture(scope="module", params=sorted(HERE.glob("releases/*")), ids=lambda path: path.name)
def release(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    shutil.unpack_archive(request.param, folder)
    return folder


def faults_in(dumps):
    faults = []
    for finding in rankscope.analyze(rankscope.load(dumps)):
        if finding.severity != "info":
            faults.append((finding.kind, finding.culprits, finding.locations[0].line))
    return faults


@pytest.mark.parametrize("example", FINDINGS)
def test_its_dumps_open_whole(release, example):
    run = rankscope.load(release / example / "dumps")
    contents = json.loads((release / example / "contents.json").read_text())
    assert list(map(int, contents)) == sorted(run.ranks)
    for rank in run:
        counts = contents[str(rank.number)]
        assert len(rank.notes) == counts.pop("notes") > 0
        assert {name: len(rank.table(getattr(tables, name.upper()))) for name in counts} == counts
    assert run.gaps == []


@pytest.mark.parametrize("example", FINDINGS)
def test_its_dumps_give_their_verdict_summary_and_trace(release, example, tmp_path):
    dumps = release / example / "dumps"
    assert faults_in(dumps) == FINDINGS[example]
    assert "aten::addmm" in rankscope_cli("summary", dumps, "--json", "--top", "100").stdout
    assert rankscope_cli("export", dumps, "-o", tmp_path / "trace.pftrace").status == 0


def test_its_json_keys_are_still_promised(release):
    """test_json_keys.py holds the commands to today's list."""

    def keys_in(folder):
        lines = (folder / "json_keys.txt").read_text().splitlines()
        return {(path, key) for path, *keys in map(str.split, lines) for key in keys}

    assert keys_in(release) and keys_in(release) - keys_in(HERE) == set()


def test_its_hang_example_runs(release, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        master = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    source = AS_TORCHRUN_WOULD.format(script=str(release / "examples/hang.py"))
    job = record_ranks(tmp_path, source, "--hang-after", "5", "--abort-on-hang", env=master)
    assert (job.status, faults_in(job.dumps)) == (124, FINDINGS["hang"]), job.stderr


def test_its_leak_example_runs(release, tmp_path):
    job = record_script(tmp_path, (release / "examples/leak.py").read_text(), "--sanitize", "leaks")
    assert (job.status, faults_in(job.dumps)) == (0, FINDINGS["leak"]), job.stderr


def test_its_profiled_loop_runs(release, tmp_path):
    job = run_script(tmp_path, (release / "examples/profiled_loop.py").read_text())
    assert (job.status, faults_in(job.dumps)) == (0, []), job.stderr
    assert "DataLoader" in rankscope_cli("summary", job.dumps).stdout
