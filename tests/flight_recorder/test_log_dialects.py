"""Each launcher's and engine's way of saying who failed."""

import re

import pytest
from support import job_logs
from support.job_logs import (
    LOST_PEER,
    banner,
    cancelled,
    deepspeed_fails,
    deepspeed_starts,
    prefixed,
    steps,
    torchrun_fails,
    traceback,
    verdict,
)

from rankscope_flight_recorder.readers.logs.dialects import DIALECTS

ERROR = "KeyError: 'label'"
NOTICED = (
    "noticed that process rank 5 with PID 81 on node n2 exited on signal 11 (Segmentation fault)."
)
BAD = "=   BAD TERMINATION OF ONE OF YOUR APPLICATION PROCESSES\n"
VLLM_ERROR = "ERROR 05-06 07:00:00 [core.py:8] "
VLLM_DIED = f"{VLLM_ERROR}Worker proc VllmWorker-3 died unexpectedly, shutting down executor.\n"
ENGINE_DEAD = traceback("vllm.v1.engine.exceptions.EngineDeadError: EngineCore had an issue.")
SGLANG_RAISED = "[2025-05-06 07:00:00 {}] Scheduler hit an exception: " + traceback(
    ERROR, outermost="run"
)


def ray_task(pid, *rest):
    return (
        f"ray.exceptions.RayTaskError(KeyError): ray::Actor.work() (pid={pid}, ip=10.0.0.2)\n"
        f'  File "/srv/actor{pid}.py", line 7, in work\n' + "".join(rest)
    )


def checkpoint_error(rank):
    outer = traceback(
        "checkpoint.api.CheckpointException: CheckpointException ranks:dict_keys([2])"
    )
    inner = 'Traceback (most recent call last): (RANK 2)\n  File "/srv/io.py", line 3, in write\n'
    return prefixed(f"[rank{rank}]: ", f"{outer}{inner}OSError: [Errno 28] No space left\n")


# For each dialect: a log, its culprits, and what the verdict must say.
LOGS = {
    "torchrun": [
        (
            "".join(map(checkpoint_error, range(3))) + torchrun_fails({0: 1, 1: 1, 2: 1}),
            [2],
            "No space left",
        ),
        (
            "Traceback (most recent call last):\n" * 2
            + '  File "/srv/train.py", line 6, in <module>\n' * 2
            + "torchtorch..OutOfMemoryErrorOutOfMemoryError: : out of memoryout of memory\n"
            + torchrun_fails({0: 1, 1: 1}),
            [0, 1],
            "OutOfMemoryError: out of memory\n",
        ),
        ("no such shard\n" + torchrun_fails({1: 4}), [1], "no such shard"),
    ],
    "DeepSpeed": [
        (deepspeed_starts([70, 71]) + "bad config\n" + deepspeed_fails(2), [], "bad config"),
        (deepspeed_starts([70, 71]) + deepspeed_fails(-9), [], "SIGKILL"),
        (
            deepspeed_starts([70, 71], node=3, nodes=4)
            + "[n4:70] Signal: Bus error (7)\n"
            + deepspeed_fails(-7),
            [6],
            "SIGBUS",
        ),
    ],
    "Open MPI": [
        (banner(f"mpirun {NOTICED}"), [5], "SIGSEGV"),
        (banner(f"prterun {NOTICED}".replace(" with PID", "\nwith PID")), [5], "SIGSEGV"),
        (banner("  Process name: [[7,1],4]\n  Exit code:    3"), [4], "status 3"),
        (banner("   Process name: [prterun-n1-88@1,4]\n   Exit code:    3"), [4], "status 3"),
        (
            banner(
                "MPI_ABORT was invoked on rank 1 in communicator MPI_COMM_WORLD\nwith errorcode 2."
            ),
            [1],
            "status 2",
        ),
        (prefixed("[prterun-n1-88@1,6]<stderr>: ", traceback(ERROR)), [6], "train.py:41"),
        (
            torchrun_fails({1: -11}, first_rank=8)
            + banner("Process name: [[7,1],1]\nExit code: 1"),
            [9],
            "SIGSEGV",
        ),
    ],
    "MPICH": [
        (f"{BAD}=   PID 70 RUNNING AT n1\n=   EXIT CODE: 139\n", [], "SIGSEGV"),
        (
            "".join(
                f"{BAD}=   RANK {rank} PID 7{rank} RUNNING AT n1\n"
                f"=   KILLED BY SIGNAL: {signal} (x)\n"
                for rank, signal in enumerate((9, 6, 9))
            ),
            [1],
            "SIGABRT",
        ),
        ("application called MPI_Abort(MPI_COMM_WORLD, 5) - process 3\n", [3], "status 5"),
        ("x3001c0s1: rank 12 died from signal 11 and dumped core\n", [12], "SIGSEGV"),
    ],
    "Slurm": [
        ("srun: error: Node failure on n9\n" + cancelled("DUE TO NODE FAILURE"), [], "Node n9"),
        (job_logs.timeout(0, 5) + cancelled("DUE TO NODE FAILURE"), [], "A node failed"),
        ("slurmstepd: error: Job 31 exceeded memory limit (9 > 8), being killed\n", [], "memory"),
        ("srun: error: n1: task 2: Trace/breakpoint trap (core dumped)\n", [2], "SIGTRAP"),
        (
            "sh: 1: pyton: not found\nsrun: error: n1: task 0: Exited with exit code 127\n",
            [0],
            "pyton",
        ),
        ("srun: error: Unable to create step for job 31: Memory required\n", [], "create step"),
    ],
    "vLLM": [
        (prefixed("(EngineCore_DP0 pid=9) ", VLLM_DIED) + ENGINE_DEAD, [3], "VllmWorker-3"),
        (prefixed("(EngineCore_DP1 pid=9) ", VLLM_DIED), [], "VllmWorker-3"),
        (
            prefixed(f"(Worker_TP1 pid=71) {VLLM_ERROR}", traceback(ERROR))
            + VLLM_DIED
            + ENGINE_DEAD,
            [1],
            ERROR,
        ),
        (prefixed(f"(Worker_PP1_TP0 pid=71) {VLLM_ERROR}", traceback(ERROR)), [], ERROR),
        (prefixed("(Server pid=5) (Worker_TP1 pid=71) ", traceback(ERROR)), [], ERROR),
    ],
    "SGLang": [
        (SGLANG_RAISED.format("TP2 EP2"), [2], "train.py:41"),
        (SGLANG_RAISED.format("PP1 TP0"), [], ERROR),
        ("[2025-05-06 07:00:00] Rank 0 scheduler is dead. Please check the logs.\n", [], "is dead"),
    ],
    "Ray": [
        (traceback(ray_task(70, ray_task(71, ERROR))), [], "actor71.py:7"),
        (
            "- (ip=10.0.0.2, pid=71) world_rank=3, local_rank=1, node_rank=1\n"
            + traceback(ray_task(71, ERROR))
            + "\nThe above exception was the direct cause of the following exception:\n\n"
            + traceback("ray.train.base_trainer.TrainingFailedError: The run failed."),
            [3],
            ERROR,
        ),
    ],
    "trainers": [
        (
            "Error executing job with overrides: []\n"
            + traceback(ERROR, outermost="main")
            + "Done\n",
            [],
            ERROR,
        ),
        (
            traceback(LOST_PEER, 0)
            + "[rank: 1] Child process with PID 71 terminated with code -11.\n",
            [1],
            "SIGSEGV",
        ),
    ],
    "shell": [("job.sh: line 9:  71 Bus error   (core dumped) python train.py\n", [], "SIGBUS")],
    "platforms": [("=>> PBS: job killed: mem 9000kb exceeded limit 8000kb\n", [], "memory")],
}


@pytest.mark.parametrize("dialect", DIALECTS, ids=lambda dialect: dialect.name)
@pytest.mark.parametrize("before", [steps(2), steps(3000, 9000)], ids=["short", "long"])
def test_who_failed(tmp_path, dialect, before):
    for text, culprits, words in LOGS[dialect.name]:
        outcome, blamed, said = verdict(tmp_path / "job.log", before + text)
        assert (outcome, blamed) == ("failed", [("crash", culprits)]), text
        assert words in said, text


@pytest.mark.parametrize("dialect", DIALECTS, ids=lambda dialect: dialect.name)
def test_a_table_names_only_the_fields_that_are_read(dialect):
    """Patterns are compiled on first use, so nothing else would show a typing error."""
    fields = {"rank", "engine_rank", "local", "pid", "tasks", "host", "code", "signal", "launcher"}
    for rule in dialect.rules:
        assert re.compile(rule.pattern).groupindex.keys() <= fields | {
            "nodes",
            "per_node",
            "node_rank",
        }
