"""ranks=3 kind=deadlock culprits=2 step=14

Rank 2 swaps two groups. Every host issues both calls, and the devices wait for each other.
"""

import accelerator
import torch
import torch.distributed as dist
from accelerator import device
from torch import nn

rank, world = accelerator.join()
model = nn.Linear(32, 32).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

metrics = dist.new_group()
total, count = torch.ones(32, device=device), torch.ones(1, device=device)
for step in range(400):
    accelerator.kernel(0.05)
    if rank == 2 and step == 14:
        dist.all_reduce(count, group=metrics)  # CULPRIT
        dist.all_reduce(total)
    else:
        dist.all_reduce(total)
        dist.all_reduce(count, group=metrics)
    count.item()
    optimizer.step()
torch.accelerator.synchronize()
dist.destroy_process_group()
