"""ranks=2 kind=healthy abort=yes

As with graph replay, each stack sample finds the host in the same sync, though steps go by.
"""

import accelerator
import torch
import torch.distributed as dist
from accelerator import device
from torch import nn

rank, world = accelerator.join()
model = nn.Linear(32, 32).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

dist.all_reduce(torch.ones(4, device=device))
for _ in range(28):
    accelerator.kernel(0.9)
    torch.accelerator.synchronize()
    optimizer.step()
torch.accelerator.synchronize()
dist.destroy_process_group()
