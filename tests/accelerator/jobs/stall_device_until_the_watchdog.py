"""ranks=3 kind=stall culprits=1 step=14 says=device|GPU

A kernel on rank 1 never ends. After 8 s the watchdogs abort the ranks, in no telling order.
"""

import accelerator
import torch
import torch.distributed as dist
from accelerator import device
from torch import nn

rank, world = accelerator.join(timeout=8)
model = nn.parallel.DistributedDataParallel(
    nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 4)).to(device)
)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

for step in range(400):
    batch = torch.randn(16, 32).to(device, non_blocking=True)
    accelerator.kernel(3600 if rank == 1 and step == 14 else 0.05)
    loss = model(batch).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    loss.item()
torch.accelerator.synchronize()
dist.destroy_process_group()
