"""What the log reader takes from timeouts, failures, launchers and stack dumps."""

import os

import pytest
from support import job_logs
from support.job_logs import (
    CRASH,
    LOST_PEER,
    STALL,
    call_stack,
    dump_signal,
    prefixed,
    py_spy,
    timeout,
    torchrun_fails,
    traceback,
)
from support.torch_dumps import as_json, stalled_job

import rankscope
from rankscope.core.model.collectives import Op, Progress, State, TensorSpec
from rankscope.core.model.frames import Frame, user_frame
from rankscope.core.model.process import Fate
from rankscope.core.model.tables import UNKNOWN
from rankscope_flight_recorder.readers.logs.facts import UnrankedProcess


@pytest.fixture
def load(tmp_path):
    def load(text=None, attempt=None, **files):
        for age, (name, content) in enumerate(({"job.log": text} if text else files).items()):
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(content)
            os.utime(tmp_path / name, (age, age))
        return rankscope.load(tmp_path, attempt=attempt)

    return load


def failures(run):
    """By rank; None stands for the failures that have no rank."""
    endings = [(rank.number, rank.ending) for rank in run if rank.ending.fate is not Fate.UNKNOWN]
    return {
        number: ending.error_type or ending.signal or f"exit {ending.exit_code}"
        for number, ending in endings + [(None, ending) for ending in run.unplaced_endings]
    }


def members(run):
    return [group.members for group in run.groups][1:]


def test_timeouts_become_rows_and_progress(load):
    run = load(STALL)
    (row,) = run.ranks[3].collectives
    assert (row["seq"], row["op"], row["state"]) == (812, Op.ALL_REDUCE, State.FAILED)
    assert run.calls[row["call"]].inputs == (TensorSpec("", (64,)),)
    assert user_frame(run.stacks[row["stack"]]) == Frame("/srv/train.py", 88, "mean_loss")
    assert [rank.progress[row["group"]] for rank in run][1:3] == [
        Progress(812, 811),
        Progress(811, 811),
    ]
    assert (members(run), job_logs.follows_failure(run)) == ([(0, 1, 2, 3)], True)
    assert (run.ranks[2].process.host, run.ranks[2].process.pid) == ("node0", 912)


def test_a_rank_whose_watchdog_had_not_fired_waits_too(load):
    run = load(timeout(0, 9) + dump_signal(1, 11, 8))
    assert run.ranks[1].collectives[["seq", "state"]].tolist() == [(9, State.UNFINISHED)]


@pytest.mark.parametrize(("stride", "expected"), [(1, [(0, 1), (2, 3)]), (2, [(0, 2), (1, 3)])])
def test_one_label_for_several_groups(load, stride, expected):
    text = "".join(timeout(rank, 7, group=5, group_rank=rank // stride % 2) for rank in range(4))
    assert members(load(text)) == expected


def test_a_healthy_jobs_counters_are_no_wait(load):
    run = load(
        "[rank0]:[I804 14:20:31.1 ProcessGroupNCCL.cpp:9] [PG 0 Rank 0] NCCL Work update "
        "periodically: last enqueued NCCL work: 9, last completed NCCL work: 7.\n"
    )
    assert (job_logs.follows_failure(run), run.ranks[0].progress) == (False, {})


def test_numbers_of_sends_are_not_compared(load):
    run = load(timeout(0, 70, "SEND") + dump_signal(1, 31, 31))
    assert run.ranks[0].collectives[["op", "seq"]].tolist() == [(Op.SEND, UNKNOWN)]
    assert [rank.progress for rank in run] == [{}, {}]


def test_without_labels_only_equal_numbers_are_one_group(load):
    old = "[E ProcessGroupNCCL.cpp:828] [Rank {}] Watchdog caught collective operation timeout: "
    old += "WorkNCCL(SeqNum={}, OpType=ALLREDUCE, Timeout(ms)=9) ran for 9 milliseconds\n"
    run = load("".join(old.format(*one) for one in [(0, 961), (1, 961), (2, 640), (3, 640)]))
    assert members(run) == [(0, 1), (2, 3)]


def test_the_desync_report_tells_of_silent_ranks(load):
    run = load(
        timeout(0, 6)
        + "\t   - [0, 1] joined but didn't finish collective #6 (count from 1)\n"
        + "\t     [2] finished collective #5, but didn't join collective #6 (count from 1)\n"
    )
    assert [[*rank.progress.values()] for rank in run] == [[Progress(6, 5)]] * 2 + [
        [Progress(5, 5)]
    ]


def test_a_traceback_is_an_ending(load):
    ending = load(CRASH).ranks[1].ending
    assert (ending.fate, ending.error_type, ending.message) == (
        Fate.EXCEPTION,
        "KeyError",
        "'label'",
    )
    assert ending.stack[0] == Frame("/srv/train.py", 41, "step")
    assert [(quote.line, quote.text) for quote in ending.quotes] == [(7, "KeyError: 'label'")]


def test_what_follows_a_timeout_is_not_the_failure(load):
    memory = traceback("torch.OutOfMemoryError: Tried to allocate more than 1EB memory.", 0)
    assert failures(load(timeout(0, 4) + memory)) == {0: "DistBackendError"}
    assert failures(load(memory + timeout(0, 4))) == {0: "torch.OutOfMemoryError"}


CHAIN = "\nDuring handling of the above exception, another exception occurred:\n\n"
STEPS = "".join(f"step {step} loss 0.5\n" for step in range(9))
SPAWN = "torch.multiprocessing.spawn.Process"
OOM_KILL = "slurmstepd: error: Detected 1 oom_kill event in StepId=5.0.\n"

ENDINGS = {
    "the last of a chain": (
        traceback("KeyError: 1") + CHAIN + traceback("ValueError: 2"),
        {None: "ValueError"},
    ),
    "a victim's handler raises": (
        prefixed("[rank0]: ", traceback(LOST_PEER) + CHAIN + traceback("ValueError: failed")),
        {0: "RuntimeError"},
    ),
    "caught, and training goes on": (traceback("OSError: retry") + STEPS, {}),
    "caught, and training ends": (traceback("OSError: x", outermost="save") + "Done.\n", {}),
    "another rank prints one more step": (traceback("OSError: x") + STEPS[:16], {None: "OSError"}),
    "ignored at exit": ("Exception ignored in: <function f>\n" + traceback("OSError: x"), {}),
    "a helper thread": ("Exception in thread Thread-1:\n" + traceback("OSError: x"), {}),
    "a finalizer": (traceback("OSError: busy", outermost="_run_finalizers"), {}),
    "a custom type": (traceback("data.BadShard: 7", 2), {2: "data.BadShard"}),
    "Ctrl-C": (traceback("KeyboardInterrupt", 0), {0: 2}),
    "a loader is stopped": (
        traceback("RuntimeError: DataLoader worker (pid 7) is killed by signal: Terminated. ", 1),
        {1: 15},
    ),
    "old torch, one failure": (
        traceback("KeyError: 1") + torchrun_fails({1: 1}, first_rank=8),
        {9: "KeyError"},
    ),
    "old torch, which of the two?": (
        traceback(LOST_PEER) + traceback("KeyError: 1") + torchrun_fails({0: 1, 1: 1}),
        {None: "KeyError"},
    ),
    "old torch, only a victim speaks": (
        traceback(LOST_PEER) + torchrun_fails({0: 1, 1: -9}).replace("Sending", ""),
        {0: "RuntimeError", 1: 9},
    ),
    "a segfault with no prefix": (
        job_logs.SEGFAULT + torchrun_fails({1: -11, 0: -15}) + "Segmentation fault (core dumped)\n",
        {0: 15, 1: 11},
    ),
    "killed for ignoring SIGTERM": (torchrun_fails({0: -7, 1: -9}), {0: 7, 1: 15}),
    "a local rank on the second node": (
        prefixed("[default1]:", job_logs.SEGFAULT)
        + prefixed("[default0]:", traceback(LOST_PEER, 8)),
        {8: "RuntimeError", 9: 11},
    ),
    "the role is called rank": (
        prefixed("[rank1]:", job_logs.SEGFAULT) + prefixed("[rank0]:", traceback(LOST_PEER, 8)),
        {8: "RuntimeError", 9: 11},
    ),
    "a local rank on an unknown node": (
        traceback(LOST_PEER, 6) + torchrun_fails({1: -11}, summary=False),
        {6: "RuntimeError", None: 11},
    ),
    "Slurm's tasks are ranks": (
        prefixed(" 3: ", job_logs.SEGFAULT) + "srun: error: n1: tasks 0-1: Terminated\n",
        {0: 15, 1: 15, 3: 11},
    ),
    "Slurm's tasks are nodes": (
        prefixed("1: ", torchrun_fails({2: -11}, first_rank=4))
        + "srun: error: node4: task 1: Exited with exit code 1\n",
        {6: 11},
    ),
    "far more ranks than tasks": (
        traceback(LOST_PEER, 9) + "srun: error: n1: tasks 0-1: Exited with exit code 1\n",
        {9: "RuntimeError"},
    ),
    "pods share process ids": (
        prefixed("[pod/a/main] ", torchrun_fails({0: 1, 1: -15}))
        + prefixed("[pod/b/main] ", torchrun_fails({1: -9}, first_rank=2)),
        {0: "exit 1", 1: 15, 3: 9},
    ),
    "Slurm kills the rest": (
        "srun: error: n1: task 2: Bus error\nsrun: Terminating StepId=5.0\n"
        "srun: error: n1: task 1: Killed\n",
        {1: 15, 2: 7},
    ),
    "spawn, an exception": (
        traceback(f"{SPAWN}RaisedException: ")
        + "\n-- Process 1 terminated with the following error:\n"
        + traceback("KeyError: 1", outermost="_wrap"),
        {1: "KeyError"},
    ),
    "spawn, a signal": (
        traceback(f"{SPAWN}ExitedException: process 3 terminated with signal SIGSEGV"),
        {3: 11},
    ),
    "the launcher's record": (
        torchrun_fails({2: 1}) + "  traceback : " + prefixed("  ", traceback("KeyError: 1"))[2:],
        {2: "KeyError"},
    ),
    "Ray": (
        prefixed("(Worker pid=71, ip=10.0.0.2) ", dump_signal(5, 3, 3))
        + "(raylet) A worker died or was killed while executing a task. Worker PID: 71 "
        + "(1) The process is killed by SIGKILL by OOM killer (3) crashed due to SIGSEGV\n",
        {5: "exit None"},
    ),
    "AddressSanitizer": (
        job_logs.ADDRESS_ERROR + torchrun_fails({1: 1}, launcher=4110),
        {1: "AddressSanitizer"},
    ),
    "gdb": (
        'Thread 1 "python" received signal SIGSEGV, Segmentation fault.\n'
        "#0  0x00007f6e2cae1c9b in decode (p=0x0) at decode.c:12\n",
        {None: 11},
    ),
    "HIP": (
        "Memory access fault by GPU node-4 (Agent handle: 0x5) on address 0x7f. Reason: Unknown.\n"
        + traceback("RuntimeError: HIP error: an illegal memory access was encountered", 2),
        {2: "RuntimeError"},
    ),
}


@pytest.mark.parametrize("case", ENDINGS)
def test_who_failed_and_how(load, case):
    text, expected = ENDINGS[case]
    assert failures(load(text)) == expected


def test_a_loader_workers_traceback_names_the_line(load):
    original = (
        'Original Traceback (most recent call last):\n  File "/srv/data.py", line 7, in get\n'
    )
    outer = traceback("KeyError: Caught KeyError in DataLoader worker process 0.")
    ending = load(prefixed("[rank3]: ", f"{outer}{original}KeyError: 'text'\n")).ranks[3].ending
    assert (ending.message, ending.stack[0]) == ("'text'", Frame("/srv/data.py", 7, "get"))


def test_only_a_kill_that_the_kernel_reported_is_out_of_memory(load):
    assert load(torchrun_fails({1: -9}) + OOM_KILL).ranks[1].ending.out_of_memory_kill
    assert not load(torchrun_fails({1: -9})).ranks[1].ending.out_of_memory_kill
    assert [one.out_of_memory_kill for one in load(OOM_KILL).unplaced_endings] == [True]


def test_a_flood_of_asserts_and_frames_folds_into_the_ranks_error(load):
    error = traceback("RuntimeError: CUDA error: device-side assert triggered", 1)
    run = load(job_logs.DEVICE_ASSERT * 3000 + error + job_logs.CPP_FRAMES)
    first, second, third = run.ranks[1].ending.quotes
    assert (first.line, second.line, third.line) == (1, 3007, 3008)
    assert first.text.endswith("failed. [3,000 times]")
    assert third.text.endswith("[2 C++ frames folded]")
    assert "`srcIndex < srcSelectDimSize` failed at Indexing.cu:1289" in run.ranks[1].ending.message
    assert run.unplaced_endings == []


def test_compute_sanitizer_knows_the_line_of_the_launch(load):
    run = load(job_logs.KERNEL_ERROR * 40 + traceback("RuntimeError: CUDA error: launch failure"))
    (ending,) = run.unplaced_endings
    assert "Invalid __global__ read of size 4 bytes at rows.cu:38 in gather_rows" in ending.message
    assert user_frame(ending.stack) == Frame("/srv/ops.py", 19, "forward")
    assert ending.quotes[0].text.endswith("[40 times]")


def test_stacks_of_several_tools_join_by_process_id(load):
    run = load(
        py_spy(70, "--local_rank=1", "get (multiprocessing/queues.py:113)", "main (train.py:9)")
        + py_spy(75, "--local_rank=1", "read (data.py:4)", "_worker_loop (torch/utils/data/w.py:3)")
        + 'Thread 1 (Thread 0x7f6e (LWP 70) "python"):\n#0  0x7f6e in poll ()\n   from /libc.so\n'
        + "== rank 0 ==\n"
        + py_spy(60, "", "main (train.py:12)")
    )
    assert [user_frame(rank.main_thread.stack).line for rank in run] == [12, 9]
    assert (Frame("/libc.so", 0, "poll", True),) in [one.stack for one in run.ranks[1].threads]
    assert [thread.worker_pid for thread in run.ranks[1].threads][-1] == 75
    assert job_logs.follows_failure(run)


def test_faulthandlers_dump_counts_only_if_the_job_stood_still(load):
    stacks = "Timeout (0:01:00)!\n" + job_logs.SEGFAULT.partition("\n")[2].replace("Current t", "T")
    assert load(prefixed("[default1]:", stacks)).ranks[1].main_thread.stack[0].line == 23
    assert not load(stacks + STEPS).facts.of(UnrankedProcess)
    assert load(stacks).facts.of(UnrankedProcess)


def test_files_of_single_ranks_are_named_for_them(load):
    run = load(**{"rank_2.log": job_logs.SEGFAULT, "rank_0.log": traceback(LOST_PEER)})
    assert failures(run) == {0: "RuntimeError", 2: 11}


@pytest.mark.parametrize(
    "files",
    [
        {"job.log": CRASH + traceback("OSError: 1", 0) + torchrun_fails({0: 1}, launcher=500)},
        {
            "job.log": traceback("KeyError: 1", 1)
            + torchrun_fails({1: 1}, summary=False)
            + traceback("OSError: 1", 0)
            + torchrun_fails({0: 1})
        },
        {"slurm-7.out": traceback("KeyError: 1", 1), "slurm-8.out": traceback("OSError: 1", 0)},
        {
            "a.log": "E0803 09:00:01.1 9 run.py:1] x\n" + traceback("KeyError: 1", 1),
            "b.log": "E0804 09:00:01.1 9 run.py:1] x\n" + traceback("OSError: 1", 0),
            "c.log": STEPS,
        },
    ],
    ids=["appended", "restarted", "two jobs", "two days"],
)
def test_of_several_runs_the_last_is_read(load, files):
    run = load(**files)
    assert failures(run) == {0: "OSError"}
    assert [gap.advice for gap in run.gaps] == ["Read it with --attempt 1."]
    assert failures(load(attempt=1, **files))[1] == "KeyError"


@pytest.mark.parametrize("launcher", [500, 900], ids=["another pid", "the same pid"])
def test_the_nodes_of_one_run_are_no_restarts(load, launcher):
    run = load(torchrun_fails({1: -11}) + torchrun_fails({1: -6}, first_rank=8, launcher=launcher))
    assert (failures(run), run.gaps) == ({1: 11, 9: 6}, [])


def test_a_log_adds_what_the_dumps_lack(load):
    dumps = {f"rank_{rank}.json": as_json(one) for rank, one in stalled_job().items() if rank < 3}
    text = traceback("KeyError: 1", 2) + timeout(0, 6) + call_stack(0) + timeout(3, 6)
    run = load(**dumps, **{"job.log": text})
    assert [len(rank.collectives) for rank in run] == [6, 6, 5, 1]
    assert len(members(run)) == 1
    assert run.stacks[run.ranks[0].collectives["stack"][-1]][1].line == 88
    assert failures(run) == {2: "KeyError"}


def test_ray_reports_the_error_and_line_of_its_task(load):
    (ending,) = load(
        traceback("ray.exceptions.RayTaskError(KeyError): ray::Worker.update() (pid=55)")
        + '  File "/srv/worker.py", line 7, in update\n    batch["label"]\n'
        + "KeyError: 'label'\n"
    ).unplaced_endings
    assert (ending.error_type, ending.stack[0].line) == ("KeyError", 7)
