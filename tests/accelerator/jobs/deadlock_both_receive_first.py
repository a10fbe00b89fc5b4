"""ranks=2 kind=deadlock culprits=0 step=14

In one step rank 0 receives before it sends, as rank 1 always does.
"""

import accelerator
import torch
import torch.distributed as dist
from accelerator import device
from torch import nn

rank, world = accelerator.join()
model = nn.Linear(32, 32).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

mine, theirs = torch.ones(32, device=device), torch.empty(32, device=device)
for step in range(400):
    accelerator.kernel(0.05)
    if rank == 0 and step == 14:
        dist.recv(theirs, 1)  # CULPRIT
        dist.send(mine, 1)
    elif rank == 0:
        dist.send(mine, 1)
        dist.recv(theirs, 1)
    else:
        dist.recv(theirs, 0)
        dist.send(mine, 0)
    model(theirs).sum().item()
    optimizer.step()
torch.accelerator.synchronize()
dist.destroy_process_group()
