"""Four DDP ranks on the CPU. At step 7 one sees a loss spike, and gathers where others reduce."""

import os
import tempfile

import torch
import torch.distributed as dist
from torch import multiprocessing, nn

RANKS = 4


def sync_stats(stats: torch.Tensor, spike: bool) -> torch.Tensor:
    if spike:
        parts = [torch.empty_like(stats) for _ in range(RANKS)]
        dist.all_gather(parts, stats)
        return torch.stack(parts).sum(0)
    dist.all_reduce(stats)
    return stats


def train(rank: int, store: str) -> None:
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=RANKS)
    model = nn.parallel.DistributedDataParallel(nn.Linear(32, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for step in range(12):
        inputs = torch.randn(16, 32) * (100 if (rank, step) == (3, 7) else 1)
        loss = model(inputs).square().mean()
        optimizer.zero_grad()
        loss.backward()
        mean = sync_stats(torch.full((8,), loss.item()), spike=loss.item() > 50)[0] / RANKS
        optimizer.step()
        if rank == 0:
            print(f"step {step} loss {mean:.3f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)
    torch.optim.SGD([torch.zeros(1)])  # its slow imports happen once here, and not in every rank
    with tempfile.TemporaryDirectory() as folder:
        multiprocessing.start_processes(train, (f"{folder}/store",), RANKS, start_method="fork")
