"""ranks=3 kind=stall culprits=0

The root never comes, so the others' hosts block while the communicator is set up.
"""

import time

import accelerator
import torch
import torch.distributed as dist
from accelerator import device
from torch import nn

rank, world = accelerator.join()
model = nn.Linear(32, 32).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

if rank == 0:
    time.sleep(3600)  # CULPRIT
dist.broadcast(model.weight.data, 0)
torch.accelerator.synchronize()
dist.destroy_process_group()
