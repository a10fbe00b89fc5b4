"""How the job of a log ended, and what may be claimed of it."""

import json

import pytest
from support import job_logs
from support.command_line import rankscope_cli
from support.job_logs import (
    CRASH,
    LOST_PEER,
    TORCHRUN_STARTS,
    cancelled,
    deepspeed_fails,
    deepspeed_starts,
    deepspeed_succeeds,
    nccl_error,
    prefixed,
    steps,
    timeout,
    torchrun_fails,
    traceback,
    verdict,
)

import rankscope

DONE = "Training completed\n"
LIMIT = cancelled("DUE TO TIME LIMIT")
NOBODY = [("crash", [])]
LOGGED = traceback("OSError: bad image", outermost="load")
AGENT_LOSES_THE_STORE = f"""\
Traceback (most recent call last):
  File "{job_logs.LIBRARY}/distributed/elastic/rendezvous/backend.py", line 117, in _call_store
torch.distributed.DistNetworkError: failed to recv, got 0 bytes

The above exception was the direct cause of the following exception:

Traceback (most recent call last):
  File "{job_logs.LIBRARY}/distributed/run.py", line 922, in <module>
torch.distributed.elastic.rendezvous.api.RendezvousConnectionError: The store is gone.
srun: error: node2: task 1: Exited with exit code 1
"""
SERVER_STOPS = "INFO [launcher.py:100] [shutdown] API server: shutdown triggered\n"
ENGINE_DEAD = traceback("vllm.v1.engine.exceptions.EngineDeadError: See above.")
WANDB_SUMMARY = "".join(f"wandb:   train/head{head}/epoch {head}.0\n" for head in range(9))


def mllog(key, status=None):
    return f":::MLLOG {json.dumps({'key': key, 'metadata': {'status': status}})}\n"


def timed(*clock_times):
    return "".join(
        f"2025-05-06 {time},100 INFO step {step} loss 2.5\n"
        for step, time in enumerate(clock_times)
    )


MORNING = timed("07:01:00", "07:02:00", "07:03:00", "07:04:00")


def values(*losses, name="loss"):
    return "".join(
        f"step {step} | {name}: {loss} | lr 0.1\n" for step, loss in enumerate(losses, 100)
    )


LOGS = {
    "steps, and then nothing": (steps(9), "unknown", []),
    "the last step": (steps(9, 9), "finished", []),
    "the last step of an epoch": ("epoch 1 step 9/9 loss 0.5\n", "unknown", []),
    "it says so": (steps(9) + DONE, "finished", []),
    "it says so, and trains on": (DONE + steps(9), "unknown", []),
    "wandb sums up afterwards": (steps(9) + DONE + WANDB_SUMMARY, "finished", []),
    "an MLPerf run": (mllog("run_start") + mllog("run_stop", "success"), "finished", []),
    "one that gave up": (mllog("run_start") + mllog("run_stop", "aborted"), "unknown", []),
    "a server is told to stop": (SERVER_STOPS + ENGINE_DEAD, "finished", []),
    "a server stops for its dead engine": (ENGINE_DEAD + SERVER_STOPS, "failed", NOBODY),
    "a script's closing words come too early": (
        steps(9) + "Job finished at 07:00\n",
        "unknown",
        [],
    ),
    "closing words after a crash": (traceback("KeyError: 1") + DONE, "failed", NOBODY),
    "all processes succeed": (
        deepspeed_starts([70, 71]) + LOGGED + deepspeed_succeeds([70, 71]),
        "finished",
        [],
    ),
    "one of two succeeds": (deepspeed_starts([70, 71]) + deepspeed_succeeds([70]), "unknown", []),
    "an unknown error comes last": (steps(9) + "FATAL the license ran out\n", "failed", NOBODY),
    "an unknown error comes first": ("ERROR no cache\n" + steps(9), "unknown", []),
    "a metric called error": (steps(9) + "Test error: 0.25\n", "unknown", []),
    "a script prints a status": (steps(9) + "job ended, exit code: 3\n", "failed", NOBODY),
    "a handler logs errors up to the end": (LOGGED + steps(9) + LOGGED, "unknown", []),
    "another process prints the steps": (prefixed("(A pid=7) ", LOGGED) + steps(9), "unknown", []),
    "scancel": (steps(9) + cancelled() + traceback(LOST_PEER, 1), "cut_short", []),
    "Ctrl-C": (steps(9) + traceback("KeyboardInterrupt"), "cut_short", []),
    "a crash, and then the time limit": (
        traceback("KeyError: 1", 1) + LIMIT,
        "failed",
        [("crash", [1])],
    ),
    "teardown": (DONE + nccl_error(1) + nccl_error(2), "finished", []),
    "teardown in Python": (DONE + traceback(LOST_PEER, 1, inside="barrier"), "finished", []),
    "a fault at exit": (DONE + torchrun_fails({1: -11}), "failed", NOBODY),
    "saving fails after training": (
        DONE + traceback("OSError: full", 0),
        "failed",
        [("crash", [0])],
    ),
    "a timeout after one rank is done": (
        DONE + timeout(0, 9) + timeout(1, 9),
        "failed",
        [("hang", [])],
    ),
    "silence": (MORNING + LIMIT, "cut_short", [("hang", [])]),
    "busy until the limit": (timed("16:07:00", "16:08:00", "16:09:00") + LIMIT, "cut_short", []),
    "busy, in another time zone": (
        timed("08:07:30", "08:08:30", "08:09:30") + LIMIT,
        "cut_short",
        [],
    ),
    "slow steps": (timed("03:00:00", "07:00:00", "11:00:00") + LIMIT, "cut_short", []),
    "steps with no time go on": (MORNING + steps(9) + LIMIT, "cut_short", []),
    "NaN": (values(2.5, "nan", "nan"), "unknown", [("nan", [])]),
    "NaN to a good end": (values(2.5, "nan", "nan") + DONE, "finished", [("nan", [])]),
    "NaN that passes": (values(2.5, "nan", "nan", "nan", 2.4), "unknown", []),
    "a scaler overflows": (values(1.5, "nan", "nan", name="grad_norm"), "unknown", []),
    "a NaN norm": (values(1.5, *["nan"] * 5, name="grad_norm"), "unknown", [("nan", [])]),
    "a loss that is never computed": (values(*["nan"] * 9, name="val_loss"), "unknown", []),
    "a new launch": (CRASH + TORCHRUN_STARTS + steps(9) + DONE, "finished", []),
    "new steps with no launch": (CRASH + steps(9), "unknown", []),
    "a new error with no launch": (CRASH + traceback("ImportError: x"), "failed", NOBODY),
    "requeued": (timeout(0, 5) + cancelled("DUE TO PREEMPTION") + steps(9, 9), "finished", []),
    "stdout pasted after stderr": (
        CRASH + timed(*(f"07:0{n}:00" for n in range(9))),
        "failed",
        [("crash", [1])],
    ),
    "a late node is no new run": (
        prefixed(
            "n1: ",
            deepspeed_starts([70], nodes=2) + traceback("KeyError: 1", 0) + deepspeed_fails(1),
        )
        + prefixed("n2: ", deepspeed_starts([70], node=1, nodes=2)),
        "failed",
        [("crash", [0])],
    ),
}


@pytest.mark.parametrize("case", LOGS)
def test_outcomes(tmp_path, case):
    text, outcome, blamed = LOGS[case]
    assert verdict(tmp_path / "job.log", text)[:2] == (outcome, blamed)


@pytest.mark.parametrize(
    "case", ["it says so", "steps, and then nothing", "scancel", "a new launch"]
)
def test_no_problem_is_claimed_only_of_a_job_that_ended_well(tmp_path, case):
    text, outcome, _ = LOGS[case]
    (tmp_path / "job.log").write_text(text)
    reply = rankscope_cli("analyze", tmp_path / "job.log")
    assert reply.stdout.startswith("No problem found") == (case == "it says so")
    assert reply.status == 0 and "Checked: " in reply.stdout and "job.log:" in reply.stdout
    assert rankscope_cli("analyze", tmp_path / "job.log", "--json").json()["outcome"] == outcome


def test_a_nan_deep_in_a_long_log_has_its_step_and_line(tmp_path):
    bar = "\r 4%|█ | {0}/99999 [01:00<09:00]\n{{'loss': {1}, 'grad_norm': {2}, 'epoch': 0.1}}\n"
    text = "".join(
        bar.format(step, *((0.5, 1.5) if step < 9000 else (0.0, "nan"))) for step in range(20_000)
    )
    (tmp_path / "job.log").write_text(text)
    (finding,) = rankscope.analyze(rankscope.load(tmp_path))
    assert (finding.kind, finding.step) == ("nan", 9000)
    assert finding.evidence[1].startswith("job.log:18002: {'loss': 0.0")


def test_no_break_spaces_hide_no_nan(tmp_path):
    text = values(2.5, 2.4, "nan", "nan", "nan").replace(" ", "\xa0")
    assert verdict(tmp_path / "job.log", text)[1] == [("nan", [])]


def test_stdout_and_stderr_are_read_together(tmp_path):
    (tmp_path / "job.out").write_text(MORNING)
    (tmp_path / "job.err").write_text(LIMIT)
    (finding,) = rankscope.analyze(rankscope.load(tmp_path))
    assert (finding.kind, finding.step) == ("hang", 3) and "9.10 h" in finding.summary


def test_an_earlier_run_of_a_long_file_is_read_by_itself(tmp_path):
    second = TORCHRUN_STARTS + job_logs.STALL
    (tmp_path / "job.log").write_text(steps(30_000, 99_999) + CRASH + second)
    first = rankscope.load(tmp_path, attempt=1)
    assert (list(first.ranks), first.ranks[1].ending.quotes[0].line) == ([0, 1], 30_007)
    assert not any(rank.ending.error_type == "KeyError" for rank in rankscope.load(tmp_path))


@pytest.mark.parametrize(
    "text",
    [
        "time,step,loss\n" + "2025-05-06 07:00:00,1,0.5\n" * 9000,
        "<!DOCTYPE html><html><body><p>Step 1: loss 0.5. Training completed</p></body></html>\n",
        "[" * 1_000_000,
        "A long story.\n" * 9000,
    ],
    ids=["CSV", "HTML", "brackets", "prose"],
)
def test_a_file_of_which_nothing_is_understood_says_so(tmp_path, text):
    (tmp_path / "file").write_text(text)
    reply = rankscope_cli("analyze", tmp_path / "file")
    assert reply.status == 2 and "nothing in it was understood" in reply.stderr


@pytest.mark.parametrize(
    ("before", "culprits", "summary"),
    [
        (torchrun_fails({0: 2}), (0,), "Rank 0 exited with status 2"),
        (steps(9) + DONE, (), "The job failed after it had said that its work was done"),
        (steps(9), (), "A process raised torch.distributed.DistNetworkError"),
    ],
    ids=["a rank failed", "the work was done", "nothing else"],
)
def test_an_error_of_torchruns_agent_is_no_ranks(tmp_path, before, culprits, summary):
    (tmp_path / "job.log").write_text(before + AGENT_LOSES_THE_STORE)
    first = rankscope.analyze(rankscope.load(tmp_path / "job.log"))[0]
    assert first.summary.startswith(summary)
    assert (first.culprits, first.suspects) == (culprits, ())


@pytest.mark.parametrize(
    ("error", "is_explained"),
    [
        ("RuntimeError: One of the subprocesses has abruptly died during map operation.", True),
        ("RuntimeError: DataLoader worker (pid 71) is killed by signal: Killed. ", True),
        ("KeyError: 'label'", False),
    ],
)
def test_a_memory_kill_explains_the_death_of_a_ranks_child(tmp_path, error, is_explained):
    kill = "slurmstepd: error: Detected 4 oom_kill events in StepId=7.batch.\n"
    (tmp_path / "job.log").write_text(traceback(error, 1) + torchrun_fails({1: 1}) + kill)
    first = rankscope.analyze(rankscope.load(tmp_path / "job.log"))[0]
    assert first.culprits == (1,)
    assert ("more host memory" in first.advice) == is_explained
    assert any("oom_kill" in line for line in first.evidence) == is_explained


def test_a_traceback_inside_a_message_gives_the_cause(tmp_path):
    outer = traceback("RuntimeError: The actor failed to import on the worker:")
    text = outer + "\n" + traceback("ImportError: undefined symbol: attend")
    assert verdict(tmp_path / "job.log", text)[2].startswith("A process raised ImportError")


def test_an_abort_that_follows_a_progress_bar_keeps_its_error(tmp_path):
    text = (
        "Capturing:  50%|#####     | 1/2 [00:23<00:23, 23.87s/it] "
        "terminate called after throwing an instance of 'c10::Error'\n"
        "  what():  CUDA out of memory.\n"
    )
    summary = verdict(tmp_path / "job.log", text)[2].partition("\n")[0]
    assert "c10::Error: CUDA out of memory" in summary
