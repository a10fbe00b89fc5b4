"""The output folder fills up, is deleted or stops answering, or the watcher is killed."""

import contextlib
import fcntl
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from support.jobs import finish, run_script, under_run, write_script
from support.live_jobs import AS_RANK, ask, live_job, until, watchers_of

import rankscope
from rankscope.core.capture import placement
from rankscope.core.model.process import Fate

# For each line that it reads, it trains 100 steps in a `profile` block and prints how many it has.
TRAINING = """
import sys, rankscope
steps = 0
for line in sys.stdin:
    with rankscope.profile(line.strip() or "dumps") as recording:
        for steps in range(steps + 1, steps + 101):
            with rankscope.span(f"step {steps}"):
                recording.step(steps)
    print(steps, flush=True)
"""
MIRRORED = {"RANKSCOPE_MIRROR": "1"}
NO_WATCHER = {"RANKSCOPE_DISABLE": "watcher"}


def only_rank(dumps):
    (rank,) = rankscope.load(dumps)
    return rank


def until_watched(dumps):
    until(lambda: list(dumps.glob(".leader-*")))


def left_on_the_host(stderr):
    folder = Path(stderr.partition("They stay on this host, in ")[2].partition("\n")[0])
    assert folder.is_absolute(), stderr
    return folder


FILLING = """
import contextlib, os, shutil, rankscope
with rankscope.profile() as recording:
    with contextlib.suppress(OSError), open("dumps/checkpoint", "wb", buffering=0) as file:
        while True:
            file.write(bytes(1 << 16))
    for step in range(5000):
        with rankscope.span(f"step {step}"):
            recording.step()
print(shutil.disk_usage("dumps").free, step + 1)
"""


def on_a_small_disk(folder, source, *, env):
    """Under `run`, with a real filesystem of 8 MiB. What it held is then in `kept`."""
    script = write_script(folder, source)
    (folder / "dumps").mkdir()
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    mount = "mount -t tmpfs -o size=8m none dumps"
    if not shutil.which("unshare") or subprocess.run([*private, mount], cwd=folder).returncode:
        pytest.skip("mounting a small filesystem needs root or user namespaces")
    steps = f'{mount} && "$@" && cp -r dumps kept'
    command = [*private, steps, "sh", *under_run([sys.executable, script])]
    return finish(command, script, {**AS_RANK, "RANKSCOPE_DUMP_MIB": "2", **env})


def test_a_disk_that_fills_up_loses_no_record(tmp_path):
    second = """
import subprocess, sys
late_rank = {**os.environ, "RANK": "1", "WORLD_SIZE": "2"}
subprocess.run([sys.executable, "-c", "print(7)"], env=late_rank)
"""
    job = on_a_small_disk(tmp_path, FILLING + second, env={})
    assert (job.status, sorted(job.stdout.splitlines())) == (0, ["0 5000", "7"]), job.stderr
    assert job.stderr.count("cannot record into") == 1 and "MiB are free" in job.stderr
    assert "No problem found" in job.stderr
    saved = list((tmp_path / "kept").glob("verdict-*"))  # in the room that the lease gave back
    assert bool(saved) != ("could not save the verdict" in job.stderr)
    rank = only_rank(tmp_path / "kept")
    assert (rank.process.step, rank.ending.fate) == (5000, Fate.EXITED)
    assert not list((tmp_path / "kept").glob(".*"))


def test_a_dump_that_a_full_disk_cannot_take_stays_on_its_host(tmp_path, own_host):
    job = on_a_small_disk(tmp_path, FILLING, env=own_host)
    assert (job.status, job.stdout) == (0, "0 5000\n") and "No space left" in job.stderr
    folder = left_on_the_host(job.stderr)
    assert only_rank(folder).process.step == 5000


@pytest.mark.parametrize("env", [{}, MIRRORED], ids=["in place", "mirrored"])
def test_a_deleted_folder_gets_the_whole_dump_back(tmp_path, env):
    dumps = tmp_path / "dumps"
    with live_job(tmp_path, TRAINING, run=(), env={**AS_RANK, **env}) as job:
        assert ask(job) == "100"
        until_watched(dumps)
        dumps.rename(tmp_path / "deleted")  # in one step, since the watcher writes there
        shutil.rmtree(tmp_path / "deleted", ignore_errors=True)
        assert ask(job) == "200"
        _, stderr = job.communicate()
    assert job.returncode == 0 and "No problem found" in stderr
    rank = only_rank(dumps)
    assert (len(rank.steps), rank.ending.exit_code) == (200, 0)


def test_a_folder_deleted_after_the_recording_stays_deleted(tmp_path):
    source = """
    import shutil, rankscope
    with rankscope.profile("dumps"):
        input()
    shutil.move("dumps", "deleted")
    """
    with live_job(tmp_path, source, env=MIRRORED) as job:
        until_watched(tmp_path / "dumps")
        assert job.communicate("\n") == ("", "")  # the watcher has left too
    assert not (tmp_path / "dumps").exists()


@pytest.mark.parametrize("prelude", ["", "faulthandler.enable()"])
def test_a_dump_that_is_cut_short_under_the_job_is_no_bus_error(tmp_path, prelude):
    source = f"""
    import faulthandler, glob, os, rankscope
    with rankscope.profile("dumps") as recording:
        {prelude}
        os.truncate(glob.glob("dumps/*")[0], 8 << 20)
        for step in range(20000):
            with rankscope.span("x"):
                recording.step()
    print(step + 1)
    """
    job = run_script(tmp_path, source, env=NO_WATCHER)
    assert (job.status, job.stdout) == (0, "20000\n"), job.stderr
    assert job.stderr.count("Training goes on without it") == 1
    run = job.load()
    assert run.ranks[0].ending.fate is Fate.DETACHED and "is cut short" in run.gaps[0].text


def test_a_folder_for_each_epoch_does_not_use_up_descriptors(tmp_path):
    source = """
    import os, rankscope
    for epoch in range(40):
        with rankscope.profile(f"dumps/{epoch}") as recording:
            recording.step(epoch)
        print(len(os.listdir("/proc/self/fd")))
    """
    job = run_script(tmp_path, source, env={**NO_WATCHER, "RANKSCOPE_DUMP_MIB": "2"})
    assert job.status == 0 and len(set(job.stdout.split()[10:])) == 1
    rank = only_rank(job.dumps / "5")
    assert (rank.process.step, rank.ending.fate) == (5, Fate.DETACHED)


def test_a_job_with_closed_streams_does_not_print_into_its_dump(tmp_path):
    source = """
    import contextlib, os, rankscope
    with rankscope.profile("first"):
        pass
    os.closerange(0, 2)
    with rankscope.profile("dumps") as recording:
        for stream in (0, 1):
            with contextlib.suppress(OSError):
                os.write(stream, b"loss" * 1000)
        recording.step()
    """
    assert only_rank(run_script(tmp_path, source, env=NO_WATCHER).dumps).process.step == 1


@contextlib.contextmanager
def stalled(gate):
    with gate.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def stallable(folder, faults):
    gate = {"STALLED_FOLDER": str(folder / "dumps"), "STALL_GATE": str(folder / "gate")}
    return {**faults, **gate, **MIRRORED}


def test_training_goes_on_while_the_folder_does_not_answer_and_the_copy_catches_up(
    tmp_path, faults
):
    with live_job(tmp_path, TRAINING, env=stallable(tmp_path, faults)) as job:
        assert ask(job) == "100"
        until(lambda: list((tmp_path / "dumps").glob("*.rsdump")))
        with stalled(tmp_path / "gate"):
            assert ask(job) == "200"
            assert [ask(job, "dumps/other"), ask(job, "dumps/other")] == ["300", "400"]
            assert ask(job) == "500"
        _, stderr = job.communicate()
    assert job.returncode == 0
    assert stderr.count("dumps/other: its filesystem does not answer. Training goes on") == 1
    rank = only_rank(tmp_path / "dumps")
    assert (len(rank.steps), rank.ending.exit_code) == (300, 0)


def test_a_killed_watcher_is_replaced_in_time_to_bring_the_dump_home(tmp_path):
    source = """
    import rankscope
    with rankscope.profile("dumps") as recording:
        input()
        recording.step(7)
    """
    with live_job(tmp_path, source, env=MIRRORED) as job:
        until_watched(tmp_path / "dumps")
        (watcher,) = watchers_of(tmp_path / "dumps")
        watcher.kill()
        until(lambda: has_ended(watcher))
        assert job.communicate("\n") == ("", "")
    rank = only_rank(tmp_path / "dumps")
    assert (job.returncode, rank.process.step, rank.ending.exit_code) == (0, 7, 0)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("env", [{}, MIRRORED], ids=["in place", "mirrored"])
def test_the_job_outlives_a_killed_run(tmp_path, env):
    with live_job(tmp_path, TRAINING, run=(), env={**AS_RANK, **env}) as job:
        assert ask(job) == "100"
        assert not watchers_of(tmp_path / "dumps")
        job.kill()
        job.wait()
        assert ask(job) == "200"
        job.communicate()
    rank = only_rank(tmp_path / "dumps")
    assert (rank.process.step, rank.ending.exit_code) == (200, 0)


TWO_RANKS = """
import os, signal, sys, torch, torch.distributed as dist
rank = 0 if os.fork() else 1
import rankscope
os.environ.update(RANK=str(rank), WORLD_SIZE="2")
with rankscope.profile():
    dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
    dist.barrier()
    for _ in range(2):
        if rank == 1:
            print("rank 0 waits", flush=True)
            input()  # culprit
        dist.all_reduce(torch.ones(1))
"""


@pytest.mark.full  # it must really be stopped for longer than hang-after
def test_a_suspended_job_is_not_aborted_and_a_hang_is_though_the_folder_stalls(
    tmp_path, faults, own_host, monkeypatch
):
    monkeypatch.setenv("RANKSCOPE_HOST_DIR", own_host["RANKSCOPE_HOST_DIR"])
    hang_after = 12  # long enough for rank 1 to get going again on a busy machine
    options = ("--hang-after", str(hang_after), "--abort-on-hang")
    on_the_host = placement.host_folder(tmp_path / "dumps")
    with live_job(
        tmp_path, TWO_RANKS, run=options, env=stallable(tmp_path, faults) | own_host
    ) as job:
        job.stdout.readline()
        until(lambda: [len(rank.collectives) for rank in rankscope.load(on_the_host)] == [2, 1])
        os.killpg(job.pid, signal.SIGSTOP)
        with pytest.raises(subprocess.TimeoutExpired):
            job.wait(hang_after)
        os.killpg(job.pid, signal.SIGCONT)
        until(lambda: any("stopped for" in gap.text for gap in rankscope.load(on_the_host).gaps))
        with pytest.raises(subprocess.TimeoutExpired):
            job.wait(3)  # in which the watcher looks
        assert ask(job) == "rank 0 waits"
        with stalled(tmp_path / "gate"):
            assert job.wait() == 124
        stderr = job.stderr.read()
    assert stderr.count("STALL") == 1 and "rank 1 is stuck at job.py:12" in stderr, stderr
    assert "its filesystem does not answer" in stderr
    assert left_on_the_host(stderr) == on_the_host
    assert [len(rank.collectives) for rank in rankscope.load(on_the_host)] == [3, 2]
