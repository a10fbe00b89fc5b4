"""Which ranks `stacks` takes the processes of a running job for."""

import pytest
from support.command_line import rankscope_cli

from rankscope.commands import stacks
from rankscope.core.model.frames import Frame
from rankscope_flight_recorder.readers import live_job


def each(ranks, **variables):
    return [{name: str(value).format(rank) for name, value in variables.items()} for rank in ranks]


CASES = {
    "torchrun": (
        each((4, 5), RANK="{}", WORLD_SIZE=8, SLURM_PROCID=1, SLURM_STEP_NUM_TASKS=2),
        [4, 5],
    ),
    "srun": (each((6, 7), SLURM_PROCID="{}", SLURM_STEP_NUM_TASKS=8, LOCAL_RANK=0), [6, 7]),
    "Open MPI": (each((3, 2), OMPI_COMM_WORLD_RANK="{}", OMPI_COMM_WORLD_SIZE=4), [3, 2]),
    "MPICH": (each((1,), PMI_RANK="{}", PMI_SIZE=2), [1]),
    "Lightning on one node": ([{}, *each((1,), LOCAL_RANK="{}", WORLD_SIZE=2)], [0, 1]),
    "local ranks of one node of two": (each((0, 1), LOCAL_RANK="{}", WORLD_SIZE=4), None),
    "local ranks of who knows how many": (each((0, 1), LOCAL_RANK="{}"), None),
    "spawned in one task": (each((1, 1), SLURM_PROCID="{}", SLURM_STEP_NUM_TASKS=2), None),
}


@pytest.mark.parametrize("case", CASES)
def test_global_ranks(case):
    variables, ranks = CASES[case]
    assert live_job.global_ranks(variables) == ranks


class Worker:
    def __init__(self, local_rank):
        self.pid, self.local_rank = 70 + local_rank, local_rank

    def environ(self):
        return {"LOCAL_RANK": str(self.local_rank), "WORLD_SIZE": "16"}

    def stack(self):
        waiting = (
            Frame("/venv/site-packages/torch/distributed/distributed_c10d.py", 9, "all_reduce"),
        )
        return (
            *waiting * (self.local_rank != 1),
            Frame("/srv/train.py", 20 + (self.local_rank != 1), "main"),
        )


def test_a_local_rank_is_never_shown_as_a_global_one(monkeypatch):
    monkeypatch.setattr(stacks, "find_ranks", lambda pid: [Worker(rank) for rank in range(3)])
    monkeypatch.setattr(live_job, "_main_stack", Worker.stack)
    monkeypatch.setattr(live_job, "_BETWEEN_LOOKS_S", 0)
    reply = rankscope_cli("stacks")
    assert "process 71 (local rank 1)  <- the odd one" in reply.stdout
    assert "rank 1" not in reply.stdout.replace("local rank", "").lower()
