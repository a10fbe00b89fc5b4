"""A two-rank job that leaves one of each thing in its dumps: spans, operators and messages."""


def short_training(then="pass"):
    """`then` is one line that the ranks run after the last step, before their barrier."""
    return f"""
import time
import torch, torch.distributed as dist
import rankscope

def main(rank, world_size):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(4):
        with rankscope.span("forward"):
            loss = model(torch.ones(2, 8)).sum()
        loss.backward()
        optimizer.step()
        dist.send(torch.ones(1), 1) if rank == 0 else dist.recv(torch.ones(1), 0)
    {then}
    dist.barrier()
"""
