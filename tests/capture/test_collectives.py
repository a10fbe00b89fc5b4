"""One real job that makes every kind of call, and what its dumps must then hold."""

import pytest
from support.jobs import record_ranks
from support.torch_release import needs_fsdp2

from rankscope.core.model.collectives import Call, Op, State, TensorSpec
from rankscope.core.model.frames import user_frame
from rankscope.watch.attempt_files import dumps_in, open_all

JOB = """
import contextlib
import torch, torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed import fsdp
from torch.distributed._tensor import DTensor, Partial
import rankscope

def plain(rank, world):
    dist.all_reduce(torch.ones(2, 3, dtype=torch.int64), op=dist.ReduceOp.MAX)
    dist.broadcast(torch.ones(4), src=1)
    dist.reduce(torch.ones(5), dst=2)
    dist.all_gather([torch.ones(6) for _ in range(world)], torch.ones(6))
    dist.gather(torch.ones(1), [torch.ones(1) for _ in range(world)] if rank == 0 else None)
    dist.scatter(torch.ones(1), [torch.ones(1) for _ in range(world)] if rank == 0 else None)
    dist.reduce_scatter_tensor(torch.ones(2), torch.ones(2 * world))
    taken = [rank + 1] * world
    dist.all_to_all_single(torch.ones(sum(taken), 2), torch.ones(6, 2), taken, [1, 2, 3])
    dist.barrier()
    dist.monitored_barrier()

def messages(rank):
    group = dist.new_group([1, 2])
    if rank == 1:
        dist.send(torch.ones(3), dst=2, group=group, tag=5)
        dist.isend(torch.ones(3), dst=2, group=group, tag=5).wait()
    elif rank == 2:
        dist.recv(torch.ones(3), src=1, group=group, tag=5)
        dist.recv(torch.ones(3), group=group, tag=5)

def from_ddp():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        with rankscope.span("forward"), torch.profiler.record_function("inner"):
            loss = model(torch.ones(2, 4)).sum()
        loss.backward()  # buckets
        optimizer.step()

def from_fsdp(mesh):
    if hasattr(fsdp, "fully_shard"):
        fsdp.fully_shard(torch.nn.Linear(6, 6), mesh=mesh)(torch.ones(1, 6)).sum().backward()

def from_dtensor(mesh):
    DTensor.from_local(torch.ones(7), mesh, [Partial()]).full_tensor().sum().item()

def in_compiled_code():
    def reduced(x):
        return functional.all_reduce(x * 2, "sum", dist.group.WORLD) + 1
    assert torch.compile(reduced, backend="aot_eager", fullgraph=True)(torch.ones(9))[0] == 7

def async_in_compiled_code():
    def reduced(x):
        y = x * 2
        dist.all_reduce(y, async_op=True).wait()
        return y + 1
    assert torch.compile(reduced, backend="eager")(torch.ones(10))[0] == 7

def phantoms(rank):
    if rank == 0:
        # An older torch has no kernel for these, and says so only after ours has seen them.
        with contextlib.suppress(RuntimeError), FakeTensorMode():
            dist.all_reduce(torch.ones(3))
        with contextlib.suppress(RuntimeError):
            dist.all_reduce(torch.ones(3, device="meta"))

def refused(rank):
    if rank == 1:
        try:
            dist.all_gather([torch.ones(1)], torch.ones(1))
        except (RuntimeError, ValueError):
            pass

def in_inference_mode():
    with torch.inference_mode():
        dist.all_reduce(torch.ones(11))

def main(rank, world):
    mesh = init_device_mesh("cpu", (world,))
    plain(rank, world)
    messages(rank)
    phantoms(rank)
    refused(rank)
    from_ddp()
    from_fsdp(mesh)
    from_dtensor(mesh)
    in_compiled_code()
    async_in_compiled_code()
    in_inference_mode()
    for again in range(2):
        dist.barrier()
        dist.destroy_process_group()
        dist.init_process_group("gloo", f"file://{__file__}.{again}", rank=rank, world_size=world)
        dist.all_reduce(torch.ones(20 + again))  # anew
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    job = record_ranks(tmp_path_factory.mktemp("collectives"), JOB, ranks=3)
    assert job.status == 0, job.stderr
    return job


@pytest.fixture(scope="module")
def run(job):
    return job.load()


def made_in(run, function, rank=0):
    rows = run.ranks[rank].collectives
    return rows[
        [any(frame.function == function for frame in run.stacks[one]) for one in rows["stack"]]
    ]


def float32(*shape):
    return TensorSpec("float32", shape)


def test_legal_differences_are_no_finding(job):
    assert job.findings("error", "warning") == []
    gaps = [finding.summary for finding in job.findings("info") if finding.kind == "gap"]
    assert [gap for gap in gaps if "was stopped" not in gap] == []  # which a busy machine does


def test_each_call_has_its_operation_number_root_and_times(run):
    rows = made_in(run, "plain", rank=1)
    assert [Op(op).label for op in rows["op"]] == [
        "all_reduce",
        "broadcast",
        "reduce",
        "all_gather",
        "gather",
        "scatter",
        "reduce_scatter",
        "all_to_all",
        "barrier",
        "monitored_barrier",
    ]
    assert rows["seq"].tolist() == list(range(1, 11))
    assert rows["peer"].tolist() == [-1, 1, 2, -1, 0, 0, -1, -1, -1, -1]
    assert (rows["state"] == State.DONE).all()
    assert ((rows["issued"] <= rows["start"]) & (rows["start"] <= rows["end"])).all()
    assert run.groups[rows["group"][0]].members == (0, 1, 2)


def test_each_call_has_its_arguments(run):
    calls = [run.calls[call] for call in made_in(run, "plain", rank=1)["call"]]
    reduced = (TensorSpec("int64", (2, 3)),)
    assert calls[0] == Call(reduced, reduced, "max")
    assert calls[3] == Call((float32(6),), (float32(6),) * 3)
    assert calls[7] == Call((float32(6, 2),), (float32(6, 2),), "", (1, 2, 3), (2, 2, 2))


def test_messages_name_global_ranks_and_count_apart(run):
    sent, received = made_in(run, "messages", 1), made_in(run, "messages", 2)
    assert sent[["op", "peer", "tag", "seq"]].tolist() == [(Op.SEND, 2, 5, 1), (Op.SEND, 2, 5, 2)]
    assert received["peer"].tolist() == [1, -1]
    assert run.groups[sent["group"][0]].members == (1, 2)


def test_ddp_buckets_have_the_line_and_step_of_backward(job, run):
    rows = made_in(run, "backward")
    rows = rows[
        [user_frame(run.stacks[one]).line == job.line("# buckets") for one in rows["stack"]]
    ]
    assert rows[["op", "step"]].tolist() == [(Op.ALL_REDUCE, step) for step in range(3)]


@pytest.mark.parametrize(
    ("function", "ops"),
    [
        pytest.param("from_fsdp", [Op.ALL_GATHER, Op.REDUCE_SCATTER], marks=needs_fsdp2),
        ("from_dtensor", [Op.ALL_REDUCE]),
        ("in_compiled_code", [Op.ALL_REDUCE]),
        ("async_in_compiled_code", [Op.ALL_REDUCE]),
        ("in_inference_mode", [Op.ALL_REDUCE]),
        ("phantoms", []),
    ],
)
def test_calls_from_other_layers_count_exactly_once(run, function, ops):
    assert made_in(run, function)["op"].tolist() == ops


def test_a_call_that_raises_takes_no_sequence_number(run):
    assert made_in(run, "refused", 1)[["state", "seq"]].tolist() == [(State.FAILED, -1)]


def test_groups_with_one_name_stay_apart(job, run):
    rows = run.ranks[0].collectives
    rows = rows[[user_frame(run.stacks[one]).line == job.line("# anew") for one in rows["stack"]]]
    groups = [run.groups[group] for group in rows["group"]]
    assert [(group.name, group.generation) for group in groups] == [("0", 1), ("0", 2)]
    assert rows["seq"].tolist() == [1, 1]


def test_spans_and_scopes_nest(run):
    spans = run.ranks[0].spans
    outer, inner = (spans[spans["name"] == run.strings.find(name)] for name in ("forward", "inner"))
    assert outer["step"].tolist() == inner["step"].tolist() == [0, 1, 2]
    assert ((outer["start"] < inner["start"]) & (inner["end"] < outer["end"])).all()
    assert run.strings.find("init_process_group") in spans["name"]


def test_the_ranks_share_one_attempt_id(job):
    ids = [
        next((fact["attempt"] for fact in process.facts if fact.get("attempt")), None)
        for process in open_all(dumps_in(job.dumps))
    ]
    assert len(ids) == 3 and len(set(ids)) == 1 and ids[0]
