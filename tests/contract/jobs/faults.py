"""The fault that FAULT names, on rank 1."""

import os

import torch
import torch.distributed as dist

FAULT = os.environ["FAULT"]
kept = []


def race():
    statistics = torch.ones(4)
    work = dist.all_reduce(statistics, async_op=True)
    if dist.get_rank() == 1:
        statistics.mul_(2)
    work.wait()


def mismatch():
    if dist.get_rank() == 1:
        dist.all_reduce(torch.ones(4), dist.ReduceOp.MAX)
    else:
        dist.all_reduce(torch.ones(4))


def nan(inputs):
    return (inputs - 10).log()


def drift(model):
    model.module.weight.data.add_(1)


def leak():
    kept.append(torch.ones(1 << 18))
    kept.append(open(__file__))  # noqa: SIM115


def crash():
    torch.empty(1 << 50)


def main(rank, world_size):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range({"drift": 1030, "leak": 100}.get(FAULT, 12)):
        inputs = torch.randn(4, 8)
        if step == 5 and FAULT in ("race", "mismatch"):
            globals()[FAULT]()
        if rank == 1 and FAULT == "nan" and step == 5:
            inputs = nan(inputs)
        if rank == 1 and FAULT == "drift" and step in (1020, 1025):
            drift(model)
        if rank == 1 and FAULT == "leak":
            leak()
        if rank == 1 and FAULT == "crash" and step == 5:
            crash()
        model(inputs).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
