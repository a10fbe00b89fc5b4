"""The jobs of default_checks.py."""

import random
import time

import accelerator
import gpu
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

from rankscope.core.model.collectives import State


def train(model, steps=12):
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(steps):
        accelerator.kernel(0.02)
        model(gpu.batch()).square().mean().backward()  # <- backward
        optimizer.step()
        optimizer.zero_grad()
    gpu.synchronize()


def ddp():
    gpu.join()
    train(DistributedDataParallel(gpu.network()))
    hooked = DistributedDataParallel(gpu.network())
    hooked.register_comm_hook(None, allreduce_hook)
    train(hooked)
    dist.destroy_process_group()


def fsdp2():
    from torch.distributed.fsdp import fully_shard

    gpu.join()
    mesh, model = init_device_mesh(gpu.device.type, (2,)), gpu.network()
    for part in (model[0], model[2], model):
        fully_shard(part, mesh=mesh)
    train(model)
    dist.destroy_process_group()


def messages():
    """The tags never agree, which NCCL does not notice."""
    rank = gpu.join()
    outgoing, incoming = gpu.batch(), gpu.batch()
    for _ in range(10):
        for sender in range(2):
            if rank == sender:
                dist.send(outgoing, 1 - rank, tag=1)
            else:
                dist.recv(incoming, 1 - rank, tag=2)
        pair = (
            dist.P2POp(dist.isend, outgoing, 1 - rank),
            dist.P2POp(dist.irecv, incoming, 1 - rank),
        )
        for work in dist.batch_isend_irecv(list(pair)):
            work.wait()
    gpu.synchronize()
    dist.destroy_process_group()


def replays():
    gpu.join()
    dist.all_reduce(gpu.batch())
    graph, count = gpu.captured(lambda: accelerator.kernel(0.02)), 0
    deadline = time.monotonic() + 12
    while time.monotonic() < deadline:
        graph.replay()
        gpu.synchronize()
        count += 1
    gpu.report(replays=count)
    dist.destroy_process_group()


def captured_collectives():
    rank, values = gpu.join(), gpu.batch()
    graph = gpu.captured(lambda: dist.all_reduce(values))
    for replay in range(21):
        if (rank, replay) == (1, 20):
            time.sleep(3600)  # <- captured_collectives
        graph.replay()
        gpu.synchronize()


def compiled():
    step = gpu.trainer(gpu.compiled(gpu.network()))
    losses = [step().item() for _ in range(12)]
    gpu.report(loss_fell=losses[-1] < losses[0])


def counters():
    gpu.join()
    values = gpu.batch()
    accelerator.kernel(0.001)
    dist.all_reduce(values)
    gpu.eventually(lambda: gpu.own_states() == [State.DONE])
    accelerator.kernel(4)
    dist.all_reduce(values)
    time.sleep(1)  # several rounds of the watchdog, in which it must not finish
    behind = gpu.own_states()
    gpu.synchronize()
    gpu.eventually(lambda: gpu.own_states() == [State.DONE] * 2)
    gpu.report(behind=behind, after=gpu.own_states())
    dist.destroy_process_group()


def leaking():
    step, lengths, had_history, kept = gpu.trainer(gpu.network()), random.Random(0), False, []
    for _ in range(40):
        batch = torch.ones(lengths.randrange(1, 16) << 16, device=gpu.counted_device)
        step()
        had_history |= gpu.has_allocator_history()
    gpu.report(history_for_varying_batches=had_history)
    del batch
    for _ in range(200):
        kept.append(torch.ones(1 << 19, device=gpu.counted_device))  # <- leaking
        step()
    torch.empty(1 << 45, device=gpu.counted_device)
