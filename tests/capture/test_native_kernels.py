"""The native kernels record what the Python ones do, and take no GIL."""

import json

import pytest
from support.accelerator import record_on_device
from support.both_kernels import rows_of, seen_by_python
from support.jobs import record_ranks, run_script
from support.samples import ROOT

import rankscope
from rankscope.core.model.collectives import CollectiveFlag, State
from rankscope_flight_recorder.notes import CallWhileHandling

IMPORTS = f"""
import contextlib, json, sys, torch, torch.distributed as dist
sys.path.append({str(ROOT / "tests")!r})
from support.both_kernels import record_with_both
"""

EVERY_OPERATOR = """
from rankscope_flight_recorder.capture.c10d.operators import find_operators

def main(rank, world):
    pair = dist.new_group([1, 2])
    group = dist.group.WORLD

    def calls(number):
        size = number + 1  # so that the last round has shapes that Python has never seen
        def one(*shape, dtype=torch.float32):
            return torch.ones(*shape, size, dtype=dtype)
        def each(*shape):
            return [one(*shape) for _ in range(world)]

        op = [dist.ReduceOp.MAX, dist.ReduceOp.MIN, dist.ReduceOp.BOR][number]
        dist.all_reduce(one(1, 2, 1, 2, 1, 2, dtype=torch.int64), op)
        dist.all_reduce(torch.tensor(1.0, dtype=torch.bfloat16), async_op=True).wait()
        group.allreduce_coalesced([one(2), one(2), one(3), one(2)]).wait()
        dist.broadcast(one(0), src=1)
        dist.reduce(one(), dst=2, op=dist.ReduceOp.PRODUCT)
        dist.all_gather(each(), one())
        group._allgather_base(one(world), one(1)).wait()
        group.allgather_coalesced([[one(), one(2)] for _ in range(world)], [one(), one(2)]).wait()
        group.allgather_into_tensor_coalesced([one(world), one(2 * world)], [one(1), one(2)]).wait()
        dist.gather(one(), each() if rank == 1 else None, dst=1)
        dist.scatter(one(), each() if rank == 0 else None)
        dist.reduce_scatter(one(), each())
        group._reduce_scatter_base(one(1), one(world)).wait()
        group.reduce_scatter_tensor_coalesced([one(1)], [one(world)]).wait()
        with contextlib.suppress(RuntimeError):  # an older gloo has none
            dist.all_to_all(each(), each())
        taken = [rank + 1] * world
        dist.all_to_all_single(one(sum(taken)), one(6), taken, [1, 2, 3])
        dist.barrier()
        dist.monitored_barrier()
        if rank == 1:
            dist.send(one(), 2, pair, tag=number)
            dist.isend(one(), 2, pair).wait()
        elif rank == 2:
            dist.recv(one(), 1, pair, tag=number)
            dist.recv(one(), group=pair)
        with contextlib.suppress(RuntimeError, ValueError):
            dist.all_gather([one()], one())  # refused
        with contextlib.suppress(RuntimeError):
            dist.all_reduce(torch.ones(3, device="meta"))

    record_with_both(calls, rank)
    if rank == 0:
        with open("operators.json", "w") as file:
            json.dump([operator.name for operator in find_operators()[0]], file)
"""

ON_A_DEVICE = """
from unittest import mock
from support.pretend_cuda import pretend_graphs_on

def main(rank, world):
    join(rank, world)
    pretend_graphs_on(accelerator)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4).to(device))
    for _ in range(2):  # DDP agrees on its buckets
        model(torch.ones(2, 4, device=device)).sum().backward()

    refused = torch.cuda.CUDAGraph()

    def calls(number):
        refusing = mock.patch.object(torch._C._CUDAGraph, "capture_begin", side_effect=RuntimeError)
        with refusing, contextlib.suppress(RuntimeError):
            refused.capture_begin()  # and so no capture is open
        tensor = torch.ones(number + 1, device=device)
        dist.all_reduce(tensor)
        dist.broadcast(tensor, 1, async_op=True).wait()
        (dist.send if rank else dist.recv)(tensor, 1 - rank, tag=7)
        output = model(torch.ones(2, 4, device=device))
        output.register_hook(lambda _: dist.reduce(tensor, 0))
        if number % 2:  # another line than in the pass before
            output.sum().backward()
        else:
            output.sum().backward()
        batch = [dist.P2POp(dist.isend if rank else dist.irecv, tensor, 1 - rank)]
        for work in dist.batch_isend_irecv(batch):
            work.wait()
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin()
        dist.all_reduce(tensor)
        graph.capture_end()
        torch.accelerator.synchronize()

    record_with_both(calls, rank)
"""


@pytest.fixture(scope="module")
def on_gloo(tmp_path_factory):
    job = record_ranks(tmp_path_factory.mktemp("gloo"), IMPORTS + EVERY_OPERATOR, ranks=3)
    assert job.status == 0, job.stderr
    return job


@pytest.fixture(scope="module")
def on_device(tmp_path_factory):
    job = record_on_device(tmp_path_factory.mktemp("device"), IMPORTS + ON_A_DEVICE)
    assert job.status == 0, job.stderr
    return job


def test_the_job_calls_every_operator_and_python_sees_none_of_the_repeats(on_gloo):
    seen = seen_by_python(on_gloo)
    operators = json.loads((on_gloo.script.parent / "operators.json").read_text())
    called = {name for rank in seen.values() for name in rank["python"]}
    assert called == set(operators) - {"gather_into_tensor_"}  # which gloo lacks
    assert [rank["native"] for rank in seen.values()] == [{}] * 3


@pytest.mark.parametrize("rank", range(3))
def test_both_record_the_same_rows(on_gloo, rank):
    assert rows_of(on_gloo, "native", rank) == rows_of(on_gloo, "python", rank)
    native, python = (
        rankscope.load(on_gloo.script.parent / kind).ranks[rank].collectives["state"].tolist()
        for kind in ("native", "python")
    )
    assert native == python and set(native) == {State.DONE, State.FAILED}


@pytest.mark.parametrize("rank", range(2))
def test_both_record_the_same_rows_on_a_device(on_device, rank):
    rows = rows_of(on_device, "native", rank)
    assert rows == rows_of(on_device, "python", rank)
    for flag in (CollectiveFlag.CAPTURED, CollectiveFlag.COALESCED, CollectiveFlag.END_MARKED):
        assert any(row["flags"] & flag for row in rows)


def test_on_a_device_python_sees_only_batches_and_captures(on_device):
    seen = seen_by_python(on_device)
    assert seen[0]["native"] == {"recv_": 1, "allreduce_": 1}
    assert seen[0]["python"] == {"recv_": 2, "allreduce_": 3, "broadcast_": 1, "reduce_": 1}


IN_ONE_PROCESS = """
import json, os, sys, threading, time
from unittest import mock
import torch, torch.distributed as dist, rankscope
from rankscope import sessions
from rankscope_flight_recorder.capture import collectives
from rankscope_flight_recorder.capture.c10d.groups import Groups

os.environ["RANKSCOPE_DISABLE"] = "watcher"
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
results = {}

# TorchScript runs this loop without the GIL, and waits in it until another thread has that.
loop = torch.jit.CompilationUnit('''
def loop(go: Tensor, tensor: Tensor, group: __torch__.torch.classes.c10d.ProcessGroup,
         op: __torch__.torch.classes.c10d.ReduceOp, count: int):
    go[0] = 1
    while not bool(go[1]):
        pass
    results = [go, tensor]  # torch takes the GIL to let go of a tensor that Python knows
    for _ in range(count):
        results += torch.ops.c10d.allreduce_([tensor], group, op, None)[0]
    return results
''').loop

def calls_made_while_the_gil_is_held(folder, patience):
    with rankscope.profile(folder, detail="off") as recording:
        dist.all_reduce(torch.ones(2))
        recording.step()
        log = sessions.current.kept(Groups).log
        go = torch.zeros(2)
        flags = go.numpy()
        boxed = dist.group.WORLD.boxed(), torch.classes.c10d.ReduceOp()
        thread = threading.Thread(target=loop, args=(go, torch.ones(3), *boxed, 100))
        thread.start()
        while not flags[0]:
            time.sleep(0.001)
        sys.setswitchinterval(1000)
        flags[1], deadline = 1, time.monotonic() + patience
        while log.newest < 101 and time.monotonic() < deadline:
            pass
        made = log.newest - 1
        sys.setswitchinterval(0.005)
        thread.join()
    return made

results["native"] = calls_made_while_the_gil_is_held("native", 30)
with mock.patch.object(collectives, "prepare_native_kernels", lambda: False):
    results["python"] = calls_made_while_the_gil_is_held("python", 0.3)

with rankscope.profile("addresses") as recording:
    recording.step()
    for number in range(20):
        group = dist.ProcessGroup(dist.HashStore(), 0, 1)
        backend = dist.ProcessGroupGloo(dist.HashStore(), 0, 1)
        group._register_backend(torch.device("cpu"), group.BackendType.GLOO, backend)
        group._set_group_name(f"group{number}")
        for _ in range(2):
            group.allreduce([torch.ones(1)]).wait()
        del group, backend

with rankscope.profile("handling") as recording:
    recording.step()
    dist.barrier()
    try:
        raise KeyError("lost")
    except KeyError:
        for _ in range(3):
            dist.barrier()

with rankscope.profile("wrapped") as recording:
    dist.broadcast(torch.ones(7), 0)
    for size in range(9000):
        dist.all_reduce(torch.ones(0, size))
        recording.step()
    dist.broadcast(torch.ones(7), 0)
    dist.all_reduce(torch.ones(0, 0))
print(json.dumps(results))
"""


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    own_recorder_off = {"TORCH_FR_BUFFER_SIZE": "0"}  # torch's takes the GIL for its stacks
    job = run_script(tmp_path_factory.mktemp("alone"), IN_ONE_PROCESS, env=own_recorder_off)
    assert job.status == 0, job.stderr
    return job


def test_calls_go_on_while_another_thread_holds_the_gil(alone):
    assert json.loads(alone.stdout) == {"native": 100, "python": 0}


def test_a_group_at_the_address_of_a_freed_one_is_a_new_group(alone):
    run = rankscope.load(alone.script.parent / "addresses")
    names = [run.groups[group].name for group in run.ranks[0].collectives["group"]]
    assert names == [f"group{number // 2}" for number in range(40)]


def test_a_call_in_an_exception_handler_is_noted_once(alone):
    rank = rankscope.load(alone.script.parent / "handling").ranks[0]
    assert [note.error for note in rank.notes_of(CallWhileHandling)] == ["KeyError('lost')"]


def test_arguments_are_written_again_once_the_ring_has_lost_them(alone):
    run = rankscope.load(alone.script.parent / "wrapped")
    calls = [run.calls[call] for call in run.ranks[0].collectives["call"][-2:]]
    assert [call.inputs[0].shape for call in calls] == [(7,), (0, 0)]
