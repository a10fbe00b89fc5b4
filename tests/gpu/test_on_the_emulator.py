"""What only a device shows: its backward thread, its graphs, its phases and symmetric memory."""

import numpy as np
import pytest
from support.accelerator import record_on_device
from support.command_line import rankscope_cli
from support.samples import ROOT

from rankscope.core.model.collectives import CollectiveFlag, Op, State
from rankscope.core.model.frames import user_frame
from rankscope.core.model.tables import DEVICE_MARKS, UNKNOWN
from rankscope.core.timing.device_steps import device_steps

GRAPHS = f"""
sys.path.append({str(ROOT / "tests")!r})
from support.pretend_cuda import pretend_graphs_on

def captured(body):
    pretend_graphs_on(accelerator)
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    body()
    graph.capture_end()
    return graph
"""

HEALTHY = """
import torch.distributed._symmetric_memory as symmetric
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

library = torch.library.Library("symm_mem", "IMPL")
library.impl("one_shot_all_reduce", lambda tensor, *_: tensor.clone(), "PrivateUse1")

class SlowBackward(torch.autograd.Function):
    forward = staticmethod(lambda context, tensor: tensor.clone())
    backward = staticmethod(lambda context, gradient: kernel(0.04) or gradient)

def layer():
    return torch.nn.Linear(4, 4).to(device)

def main(rank, world):
    join(rank, world)
    batch = torch.ones(2, 4).to(device)
    sharded, hooked, plain = layer(), DDP(layer()), DDP(layer())
    fully_shard(sharded, mesh=init_device_mesh(device.type, (world,)))
    hooked.register_comm_hook(None, allreduce_hook)
    sharded(batch).sum().backward()  # fsdp2
    hooked(batch).sum().backward()  # hooked ddp
    plain(batch).sum().backward()  # plain ddp

    model = layer()
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(4):
        for _ in range(2):
            kernel(0.01)
            SlowBackward.apply(model(batch)).sum().backward()
        kernel(0.03)
        optimizer.step()

    def whole_step():
        dist.all_reduce(batch)  # captured
        model(batch).sum().backward()
        optimizer.step()

    torch.accelerator.synchronize()
    graph = captured(whole_step)
    for _ in range(5):
        graph.replay()

    with contextlib.suppress(RuntimeError):  # there is no allocator for it here
        symmetric.rendezvous(batch, dist.group.WORLD)
    torch.ops.symm_mem.one_shot_all_reduce(batch, "sum", dist.group.WORLD.group_name)  # symmetric
    dist.all_reduce(batch)
    torch.accelerator.synchronize()
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    job = record_on_device(tmp_path_factory.mktemp("device"), f"import contextlib{GRAPHS}{HEALTHY}")
    assert job.status == 0, job.stderr
    return job


@pytest.fixture(scope="module")
def run(job):
    return job.load()


def rows_from(run, line):
    rows = run.ranks[0].collectives
    frames = [user_frame(run.stacks[stack]) for stack in rows["stack"]]
    return rows[[frame is not None and frame.line == line for frame in frames]]


def test_the_job_is_healthy(job):
    assert job.findings("error") == []


@pytest.mark.parametrize(
    ("marker", "op"),
    [("# fsdp2", Op.REDUCE_SCATTER), ("# hooked", Op.ALL_REDUCE), ("# plain", Op.ALL_REDUCE)],
)
def test_collectives_of_the_backward_thread_have_the_users_line(job, run, marker, op):
    rows = rows_from(run, job.line(marker))
    (thread,) = rows["thread"][rows["op"] == op]
    assert thread != run.ranks[0].process.pid


def test_each_replay_has_the_collectives_of_its_graph(job, run):
    captured, *replayed = rows_from(run, job.line("# captured"))
    assert captured["flags"] & CollectiveFlag.CAPTURED
    assert not captured["flags"] & CollectiveFlag.MARKED  # an event would be captured with it
    assert [row["state"] for row in replayed] == [State.DONE] * 5
    assert np.diff([row["seq"] for row in replayed]).tolist() == [1] * 4
    assert {row["end"] for row in replayed} == {UNKNOWN}


def test_a_replay_of_a_whole_step_is_a_step(job, run):
    assert rows_from(run, job.line("# captured"))["step"].tolist() == [4, 5, 6, 7, 8, 9]
    assert run.ranks[0].process.step == 10


def test_a_step_has_its_phases_on_the_device(run):
    steps = device_steps(run.ranks[0])
    assert steps["step"].tolist() == [1, 2, 3, 6, 7, 8, 9]
    eager, replayed = steps[:3], steps[3:]
    # An emulated kernel may take longer on a busy machine, but never less.
    for phase, least_ms in (("forward", 20), ("backward", 80), ("optimizer", 30)):
        assert (eager[phase] >= 0.9e6 * least_ms).all(), phase
        assert (replayed[phase] == UNKNOWN).all()
    total = eager["forward"] + eager["backward"] + eager["optimizer"]
    assert (total == eager["end"] - eager["start"]).all()


def test_the_summary_gives_the_phases_of_the_chosen_steps(job):
    reply = rankscope_cli("summary", job.dumps, "--steps", "3", "--json")
    device = reply.json()["ranks"][0]["steps"]["device"]
    assert device["count"] == 1 and device["backward_ns"] >= 72e6
    assert "On the device a step takes" in rankscope_cli("summary", job.dumps).stdout


def test_symmetric_memory_has_a_sequence_of_its_own_and_a_gap_for_the_rest(job, run):
    (row,) = rows_from(run, job.line("# symmetric"))
    assert (row["op"], row["seq"], row["state"]) == (Op.ALL_REDUCE, 1, State.DONE)
    assert run.groups[row["group"]].name == "0/symm_mem"
    assert any("symmetric memory" in gap.text for gap in run.gaps)


REPLAYING = """
def main(rank, world):
    join(rank, world)
    total = torch.ones(1).to(device)
    dist.all_reduce(total)
    alone = captured(lambda: accelerator.kernel(0.02))
    together = captured(lambda: dist.all_reduce(total))  # awaited
    for graph in (alone, together):
        for _ in range(100):
            graph.replay()
            torch.accelerator.synchronize()
            kernel(0.02 if graph is together else 0)
    os.write(1, b"replayed\\n")
    while rank == 1:
        time.sleep(600)  # stalls
    together.replay()
    torch.accelerator.synchronize()
"""


def test_a_loop_of_replays_is_no_hang_and_a_missing_replay_is(tmp_path):
    job = record_on_device(tmp_path, GRAPHS + REPLAYING, "--hang-after", "1.5", "--abort-on-hang")
    assert (job.status, job.stdout) == (124, "replayed\n" * 2), job.stderr
    (stall,) = job.findings("error")
    assert (stall.kind, stall.culprits) == ("stall", (1,))
    assert stall.locations[0].line == job.line("# stalls")
    assert len(job.load().ranks[0].table(DEVICE_MARKS)) > 200
