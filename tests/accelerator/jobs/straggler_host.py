"""ranks=3 kind=straggler culprits=1

Rank 1's input doubles the step. Rank 0 logs.
"""

import time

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

for step in range(70):
    if rank == 1:
        time.sleep(0.12)  # CULPRIT
    batch = torch.randn(16, 32).to(device, non_blocking=True)
    accelerator.kernel(0.06)
    loss = model(batch).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if rank == 0:
        print(f"step {step} loss {loss:.4f}", flush=True)
torch.accelerator.synchronize()
dist.destroy_process_group()
