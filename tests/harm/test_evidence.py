"""Dumps come home whole and small, and our files replace nothing and show nothing."""

import contextlib
import gzip
import io
import os
import shutil
import signal
import socket
import stat
import subprocess
import sys
import tarfile

import psutil
import pytest
from support.command_line import rankscope_cli
from support.job_logs import CRASH
from support.jobs import record_script, run_script
from support.live_jobs import AS_RANK, ask, live_job, until
from support.scenes import play

import rankscope
from rankscope.core.capture import placement
from rankscope.core.dump.snapshots import write_snapshot
from rankscope.core.model.process import Fate
from rankscope.core.scratch import private_file
from rankscope.watch.detached import shrink_when_ended
from rankscope.watch.host_lock import take_host_lock
from rankscope.watch.recovery import bring_stranded_dumps_home

STEPPING = """
import sys, rankscope
with rankscope.profile() as recording:
    for line in sys.stdin:
        recording.step()
        print("stepped", flush=True)
"""
SECRET = "import rankscope\nwith rankscope.profile() as job: job.step(); raise ValueError('secret')"


@pytest.fixture(scope="module")
def crashed(tmp_path_factory):
    earlier = os.umask(0o022)
    yield record_script(tmp_path_factory.mktemp("crashed"), SECRET, env=AS_RANK).dumps
    os.umask(earlier)


@pytest.fixture
def dumps(crashed, tmp_path):
    return shutil.copytree(crashed, tmp_path / "dumps")


def test_a_mirrored_dump_is_whole_each_time_that_profile_ends(tmp_path, own_host):
    source = """
    import rankscope
    for steps in (30, 400, 200, 0, 700):  # the ring holds 512
        with rankscope.profile("dumps") as recording:
            for _ in range(steps):
                recording.step()
        run = rankscope.load("dumps")
        numbers = run.ranks[0].steps["step"].tolist()
        assert numbers == list(range(numbers[0], numbers[-1] + 1)) and not run.gaps
        print(len(numbers), numbers[-1])
    """
    env = {**own_host, "RANKSCOPE_DISABLE": "watcher", "RANKSCOPE_DUMP_MIB": "2"}
    job = run_script(tmp_path, source, env=env)
    assert job.stdout.splitlines() == ["30 29", "430 429", "512 629", "512 629", "512 1329"], job


def test_the_next_run_brings_home_what_a_killed_container_left(tmp_path, own_host):
    with live_job(tmp_path, STEPPING, run=(), env={**AS_RANK, **own_host}) as job:
        until(lambda: list((tmp_path / "dumps").glob("*.rsdump")))
        job.send_signal(signal.SIGSTOP)  # so that the mirror stays behind
        assert [ask(job) for _ in range(3)] == ["stepped"] * 3
        family = psutil.Process(job.pid).children()
        os.killpg(job.pid, signal.SIGKILL)
        until(lambda: not any(map(is_running, family)))
    verdict = rankscope_cli("analyze", tmp_path / "dumps")
    assert verdict.status == 1 and verdict.stdout.startswith("CRASH")
    (tmp_path / "next").mkdir()
    assert (
        "moved 1 dump of a killed job" in record_script(tmp_path / "next", "", env=own_host).stderr
    )
    (rank,) = rankscope.load(tmp_path / "dumps")
    assert (rank.process.step, rank.ending.fate) == (3, Fate.VANISHED)
    assert not [path for path in (tmp_path / "host").rglob("*") if path.is_file()]


def test_a_copy_that_gets_the_inode_number_of_its_deleted_dump_is_no_killed_rank(
    tmp_path, monkeypatch
):
    """ext4 and XFS give a freed number to the next file."""
    env = {**AS_RANK, "RANKSCOPE_DISABLE": "watcher", "RANKSCOPE_MIRROR": "0"}
    with live_job(tmp_path, STEPPING, env=env) as job:
        assert ask(job) == "stepped"
        (dump,) = (tmp_path / "dumps").glob("*.rsdump")
        copy = shutil.copy(dump, tmp_path)
        job.kill()
        job.wait()
    assert rankscope.load(dump).ranks[0].ending.fate is Fate.VANISHED

    freed, real_fstat = dump.stat(), os.fstat
    dump.unlink()

    def fstat(descriptor):
        status = real_fstat(descriptor)
        return os.stat_result((status.st_mode, freed.st_ino, *status[2:]))

    monkeypatch.setattr(os, "fstat", fstat)
    assert rankscope.load(copy).ranks[0].ending.fate is Fate.UNKNOWN


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    return False


def test_a_finished_dump_is_as_small_as_what_it_holds(crashed):
    (dump,) = crashed.glob("*.rsdump")
    assert dump.stat().st_size < 100_000


def test_a_reader_is_not_misled_by_a_dump_that_shrinks_under_it(tmp_path):
    job = play(tmp_path, {"job": SECRET})["job"]
    (dump,) = job.dumps.iterdir()
    before, during = job.load().ranks[0], job.load().ranks[0]
    steps = before.steps
    write_snapshot(dump, dump, is_live=False)
    after = job.load()
    assert len(steps) == 1 and steps == during.steps == after.ranks[0].steps
    assert after.ranks[0].ending == before.ending and not after.gaps


def test_a_dump_whose_process_outlives_its_watcher_shrinks_too(tmp_path, monkeypatch):
    job = play(tmp_path, {"job": SECRET})["job"]
    (dump,) = job.dumps.iterdir()
    started = []
    monkeypatch.setattr(
        subprocess, "Popen", lambda *a, popen=subprocess.Popen, **k: started.append(popen(*a, **k))
    )
    shrink_when_ended(dump)
    assert started[0].wait() == 0 and dump.stat().st_size < 100_000


def test_a_stranded_dump_is_left_to_a_watcher_in_another_container(tmp_path, own_host, monkeypatch):
    """Such containers share /dev/shm, and have different host names."""
    job = play(tmp_path, {"job": SECRET}, variables={"job": {**own_host, "RANKSCOPE_RUN_ID": "a"}})
    monkeypatch.setenv("RANKSCOPE_HOST_DIR", own_host["RANKSCOPE_HOST_DIR"])
    elsewhere = placement.place_of(tmp_path / "elsewhere")
    with take_host_lock(job["job"].dumps, "a"):
        monkeypatch.setattr(socket, "gethostname", lambda: "another")
        assert bring_stranded_dumps_home(elsewhere) == []
    assert bring_stranded_dumps_home(elsewhere) == list(job["job"].dumps.iterdir())


def test_verdicts_archives_and_exports_are_private(dumps, tmp_path):
    outputs = [tmp_path / name for name in ("job.tar.gz", "job.json", "job.pftrace")]
    for command, output in zip(("pack", "export", "export"), outputs, strict=True):
        assert rankscope_cli(command, dumps, "-o", output).status == 0
    (verdict,) = dumps.glob("verdict-*.json")
    assert {stat.S_IMODE(path.stat().st_mode) for path in [verdict, *outputs]} == {0o600}
    with tarfile.open(outputs[0]) as archive:
        assert {member.mode for member in archive} == {0o600}


@pytest.mark.parametrize("command", ["export", "pack"])
def test_no_other_file_is_replaced_and_no_link_followed(dumps, tmp_path, command):
    (tmp_path / "config.json").write_text('{"lr": 0.1}')
    (tmp_path / "other.pftrace").write_bytes(b"\n\x02P\x01")
    rankscope_cli("export", dumps, "-o", tmp_path / "export.json")
    (tmp_path / "link.json").symlink_to("export.json")
    (tmp_path / "dangling.json").symlink_to("nothing")
    (verdict,) = dumps.glob("verdict-*.json")
    before = {path: path.lstat() for path in [*tmp_path.glob("*.*"), verdict]}
    for target in before:
        inputs = [dumps, target] if target.name == "export.json" else [dumps]
        reply = rankscope_cli(command, *inputs, "-o", target)
        assert reply.status == 2 and "choose another name" in reply.stderr
    assert {path: path.lstat().st_ino for path in before} == {
        path: status.st_ino for path, status in before.items()
    }
    assert not (tmp_path / "nothing").exists()


@pytest.mark.parametrize("name", ["job.json", "job.json.gz", "job.pftrace"])
def test_an_export_replaces_an_earlier_one(dumps, tmp_path, name):
    statuses = [rankscope_cli("export", dumps, "-o", tmp_path / name).status for _ in range(2)]
    assert statuses == [0, 0]


def packed(tmp_path, *paths):
    reply = rankscope_cli("pack", *paths, "-o", tmp_path / "job.tar.gz")
    with tarfile.open(tmp_path / "job.tar.gz") as archive:
        names = archive.getnames()
    assert [line.strip() for line in reply.stdout.splitlines()[1:]] == names
    return names, reply.stderr


def test_pack_takes_only_evidence_from_a_folder_and_lists_it(dumps, tmp_path):
    (dumps / "train.log").write_text(CRASH)
    evidence = {path.name for path in dumps.iterdir()}
    (dumps / "corpus.txt.gz").write_bytes(gzip.compress(b"A private matter.\n" * 9000))
    (dumps / "settings.yaml").write_text("local_rank: 0\napi_key: hunter2\n")
    (tmp_path / "private.log").write_text(CRASH)
    (dumps / "link.log").symlink_to(tmp_path / "private.log")
    names, left_out = packed(tmp_path, dumps)
    assert set(names) == evidence and len(evidence) == 3
    assert all(name in left_out for name in ("corpus", "settings", "link.log"))


def test_pack_keeps_files_of_equal_names_apart(dumps, tmp_path):
    for folder in "ab":
        (tmp_path / folder).mkdir()
    shutil.copy(next(dumps.glob("*.rsdump")), tmp_path / "a/rank0")
    (tmp_path / "b/rank0").write_text(CRASH)
    with tarfile.open(tmp_path / "twice.tar", "w") as archive:
        for _ in range(2):
            member = tarfile.TarInfo("job.log")
            member.size = len(CRASH.encode())
            archive.addfile(member, io.BytesIO(CRASH.encode()))
    names, _ = packed(tmp_path, *(tmp_path / name for name in ("a/rank0", "b/rank0", "twice.tar")))
    assert len(set(names)) == 4


@pytest.mark.parametrize("is_nameless", [True, False])
def test_a_file_that_is_not_finished_leaves_nothing(tmp_path, monkeypatch, is_nameless):
    if not is_nameless:  # as on NFS
        monkeypatch.delattr(os, "O_TMPFILE")
    with pytest.raises(KeyboardInterrupt), private_file(tmp_path / "first"):
        raise KeyboardInterrupt
    with pytest.raises(FileExistsError), private_file(tmp_path / "second", replace=False):
        (tmp_path / "second").write_text("theirs")
    with private_file(tmp_path / "third") as file:
        file.write(b"ours")
    contents = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert contents == {"second": "theirs", "third": "ours"}
    assert stat.S_IMODE((tmp_path / "third").stat().st_mode) == 0o600


def test_sigterm_leaves_no_scratch_files(tmp_path):
    command = [sys.executable, "-m", "rankscope", "analyze", "-"]
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, stdin=subprocess.PIPE, env=environment) as process:
        until(lambda: list(tmp_path.glob("*/*")))
        process.terminate()
        assert process.wait() == -signal.SIGTERM
    assert not list(tmp_path.iterdir())
