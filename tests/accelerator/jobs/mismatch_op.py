"""ranks=3 kind=mismatch culprits=2 step=14

Rank 2 broadcasts where the others reduce. No host notices.
"""

import accelerator
import torch
import torch.distributed as dist
from accelerator import device
from torch import nn

rank, world = accelerator.join()
model = nn.parallel.DistributedDataParallel(
    nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 4)).to(device)
)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

for step in range(400):
    batch = torch.randn(16, 32).to(device, non_blocking=True)
    accelerator.kernel(0.05)
    loss = model(batch).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if rank == 2 and step == 14:
        dist.broadcast(loss.detach(), 0)  # CULPRIT
    else:
        dist.all_reduce(loss.detach())
torch.accelerator.synchronize()
dist.destroy_process_group()
