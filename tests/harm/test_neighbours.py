"""Jobs that share a folder get their own verdicts, and keep their own evidence."""

import sys

import pytest
from support.command_line import rankscope_cli
from support.jobs import record_script
from support.live_jobs import AS_RANK, ask, live_job
from support.scenes import play

import rankscope
from rankscope.core.dump.recorded_process import RecordedProcess
from rankscope.watch.housekeeping import keep_newest

JOINING = """
import os, torch.distributed as dist
rank = int(os.environ["RANK"])
dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
"""
ABORTING = ("--hang-after", "0.5", "--abort-on-hang")


def test_a_hang_ends_no_neighbour_of_the_same_size(tmp_path):
    healthy = "import sys, torch\nfor line in sys.stdin: print('alive', flush=True)"
    with live_job(tmp_path, healthy, run=ABORTING, env={"RANK": "1", "WORLD_SIZE": "2"}) as other:
        assert ask(other) == "alive"
        hung = record_script(tmp_path, JOINING, *ABORTING, env={"RANK": "0", "WORLD_SIZE": "2"})
        assert hung.status == 124
        assert ask(other) == "alive"
        _, stderr = other.communicate()
    assert other.returncode == 0 and "the verdict on this job" not in stderr, stderr
    assert not any(kind in stderr for kind in ("STALL", "HANG", "CRASH"))


def test_one_run_for_each_rank_is_one_job_that_ends_everywhere(tmp_path):
    """As under `srun` with a task for each GPU. Only the store's file links the ranks."""
    source = JOINING + "print(flush=True)\ninput() if rank else dist.barrier()"
    options = ("--hang-after", "2", "--abort-on-hang")
    with (
        live_job(tmp_path, source, run=options, env={"RANK": "0", "WORLD_SIZE": "2"}) as first,
        live_job(tmp_path, source, run=options, env={"RANK": "1", "WORLD_SIZE": "2"}) as second,
    ):
        assert (first.wait(), second.wait()) == (124, 124)
    finding = rankscope.analyze(rankscope.load(tmp_path / "dumps"))[0]
    assert (finding.kind, finding.culprits) == ("stall", (1,))


TRAINS = "import rankscope\nwith rankscope.profile({!r}) as recording: recording.step()\n"
HEALTHY, LINKED = TRAINS.format("dumps"), TRAINS.format("named")
CRASH = HEALTHY + "{}['label']"


def in_one_folder(folder, *jobs):
    """Each job is a source, the id of its run, that of its command, and its script's name."""
    dumps = folder / "dumps"
    scripts = {
        position: source.replace("'dumps'", repr(str(dumps)))
        for position, (source, *_) in enumerate(jobs)
    }
    variables = {
        position: {
            "RANKSCOPE_OUTPUT": str(dumps),
            "RANKSCOPE_RUN_ID": run,
            "RANKSCOPE_COMMAND_ID": command,
            "SCRIPT": script,
        }
        for position, (_, run, command, script) in enumerate(jobs)
    }
    play(folder, scripts, variables=variables)
    return dumps


def runs_in(dumps):
    return sorted(RecordedProcess.at(path).get("run", str) for path in dumps.glob("*.rsdump"))


def test_keep_deletes_neither_another_jobs_crash_nor_a_dump_that_is_linked_to(tmp_path):
    dumps = in_one_folder(
        tmp_path,
        (CRASH, "other crash", "other", "job.py"),
        (HEALTHY, "other healthy", "other", "job.py"),
        (LINKED, "linked", "ours", "job.py"),
        (CRASH, "own earlier crash", "ours", "job.py"),
        (HEALTHY, "now", "ours", "job.py"),
    )
    keep_newest(dumps, 1, "now", "ours")
    assert runs_in(dumps) == ["linked", "now", "other crash"]
    assert rankscope.load(tmp_path / "2/named").ranks[0].process.step == 1


@pytest.mark.parametrize(
    "later",
    [
        ("pass", "now", "ours", "-c"),
        ("open('checkpoint')", "now", "ours", "upload.py"),
        (HEALTHY, "now", "ours", "evaluate.py"),
        ("pass", "next", "other", "-c"),
    ],
    ids=["idle", "failing", "recorded", "under another run"],
)
def test_a_python_after_the_crash_neither_hides_nor_deletes_it(tmp_path, later):
    dumps = in_one_folder(tmp_path, (CRASH, "now", "ours", "job.py"), later)
    keep_newest(dumps, 1, later[1], later[2])
    verdict = rankscope_cli("analyze", dumps)
    assert verdict.status == 1 and "KeyError" in verdict.stdout.partition("\n")[0]


def test_a_restart_that_succeeds_is_how_the_job_ended(tmp_path):
    jobs = [(source, "now", "ours", "job.py") for source in (CRASH, HEALTHY)]
    dumps = in_one_folder(tmp_path, *jobs)
    assert rankscope_cli("analyze", dumps).status == 0
    keep_newest(dumps, 1, "now", "ours")
    assert runs_in(dumps) == ["now"]


def test_a_rank_stays_one_through_an_exec(tmp_path):
    source = f"""
    import os, sys
    if not sys.argv[1:]:
        os.execv({sys.executable!r}, [{sys.executable!r}, __file__, "again"])
    {{}}["label"]
    """
    (finding,) = record_script(tmp_path, source, env=AS_RANK).findings("error", "info")
    assert finding.kind == "crash" and "KeyError" in finding.summary
