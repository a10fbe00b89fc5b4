"""Many files give the same run, in whichever process each was read."""

import functools
import gzip
import os
import subprocess
import sys

import pytest
from support import file_readers, job_logs, memory_snapshots

import rankscope
from rankscope.core.inputs import each_file
from rankscope.core.inputs.reading import InputFile, ReadOptions

pytestmark = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="there is one core")


@pytest.fixture
def logs(tmp_path):
    (tmp_path / "rank_0.log").write_text(job_logs.traceback(job_logs.LOST_PEER))
    (tmp_path / "rank_1.log").write_text(job_logs.SEGFAULT)
    (tmp_path / "rank_2.log").write_bytes(gzip.compress(job_logs.CRASH.encode() * 999)[:-6] * 2)
    return tmp_path


@pytest.fixture
def small_is_enough(monkeypatch):
    return lambda: monkeypatch.setattr(each_file, "_WORTH_PROCESSES_BYTES", 1)


def read_with(read, folder):
    files, told = [InputFile(path, path.name) for path in sorted(folder.iterdir())], []
    options = ReadOptions(progress=lambda what, done, total: told.append(done / total))
    found, problems = each_file.in_processes(read, files, "Reading", options)
    assert told == sorted(told) and told[-1] == 1
    return found, [problem.name for problem in problems]


def test_workers_keep_the_order_and_a_bad_file_stops_no_other(logs, small_is_enough):
    read = file_readers.name_and_pid
    assert {pid for _, pid in read_with(read, logs)[0]} == {os.getpid()}
    small_is_enough()
    found, problems = read_with(read, logs)
    assert ([name for name, _ in found], problems) == (["rank_0.log", "rank_2.log"], ["rank_1.log"])
    assert os.getpid() not in {pid for _, pid in found}


def test_what_a_killed_worker_leaves_is_read_here(logs, small_is_enough):
    small_is_enough()
    read = functools.partial(file_readers.exit_unless_in, os.getpid())
    assert read_with(read, logs)[0] == [os.getpid()] * 3


def test_without_processes_all_is_read_here(logs, small_is_enough, monkeypatch):
    small_is_enough()
    monkeypatch.setattr(sys, "executable", str(logs / "no-python"))
    assert {pid for _, pid in read_with(file_readers.name_and_pid, logs)[0]} == {os.getpid()}


def test_logs_give_the_same_verdict(logs, small_is_enough):
    alone = rankscope.analyze(rankscope.load(logs))
    small_is_enough()
    assert rankscope.analyze(rankscope.load(logs)) == alone and alone[0].culprits == (1,)


def test_snapshots_give_the_same_summary(tmp_path, small_is_enough):
    for rank in range(3):
        allocator = memory_snapshots.Allocator(rank)
        allocator.allocate(memory_snapshots.MIB << rank, 1)
        allocator.write(tmp_path / f"rank{rank}.pickle")
    alone = rankscope.summary(rankscope.load(tmp_path))
    small_is_enough()
    assert rankscope.summary(rankscope.load(tmp_path)) == alone and len(alone["ranks"]) == 3


def test_workers_run_neither_the_script_nor_code_in_the_current_folder(logs, tmp_path_factory):
    for name in ("pickle", "signal", "rankscope"):
        (logs / f"{name}.py").write_text("open('it-ran', 'w')")
    script = tmp_path_factory.mktemp("script") / "script.py"
    script.write_text(
        "import os, rankscope\nfrom rankscope.core.inputs import each_file\n"
        "each_file._WORTH_PROCESSES_BYTES = 1\nprint('started')\nrankscope.load('.')\n"
        "print(os.times().children_user > 0)"
    )
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, cwd=logs)
    assert (done.stdout, done.stderr) == ("started\nTrue\n", "")
    assert not (logs / "it-ran").exists()
