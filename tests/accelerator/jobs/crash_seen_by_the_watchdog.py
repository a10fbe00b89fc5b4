"""ranks=3 kind=crash culprits=1 says=illegal|assert

A kernel on rank 1 faults while its host sleeps, so the watchdog meets the error and aborts.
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

for step in range(400):
    if rank == 1 and step == 14:
        accelerator.kernel(1)
        accelerator.faulty_kernel()
    batch = torch.randn(16, 32).to(device, non_blocking=True)
    accelerator.kernel(0.05)
    loss = model(batch).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    time.sleep(5 if step == 14 else 0)
    loss.item()
torch.accelerator.synchronize()
dist.destroy_process_group()
