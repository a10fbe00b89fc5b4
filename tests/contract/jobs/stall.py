"""Rank 1 stops at step 30. Rank 0 has a receive open that is older than its whole ring."""

import signal

import torch
import torch.distributed as dist


def load_batch(rank, step):
    if rank == 1 and step == 30:
        signal.pause()
    return torch.randn(4, 8)


def main(rank, world_size):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    early = dist.irecv(torch.zeros(1), 1) if rank == 0 else None
    for step in range(40):
        model(load_batch(rank, step)).sum().backward()
        optimizer.step()
        for _ in range(110 if step > 10 else 0):
            dist.barrier()
    early.wait() if early else dist.send(torch.zeros(1), 0)
