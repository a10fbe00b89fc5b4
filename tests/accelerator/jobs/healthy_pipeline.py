"""ranks=3 kind=healthy abort=yes

Three stages that send and receive. The last one logs.
"""

import accelerator
import torch
import torch.distributed as dist
from accelerator import device
from torch import nn

rank, world = accelerator.join()
model = nn.Linear(32, 32).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

for step in range(40):
    hidden = torch.randn(16, 32).to(device, non_blocking=True)
    if rank > 0:
        dist.recv(hidden, rank - 1)
    accelerator.kernel(0.04)
    output = model(hidden.requires_grad_())
    gradient = torch.ones_like(output)
    if rank < world - 1:
        dist.send(output.detach(), rank + 1)
        dist.recv(gradient, rank + 1)
    optimizer.zero_grad()
    output.backward(gradient)
    if rank > 0:
        dist.send(hidden.grad, rank - 1)
    optimizer.step()
    if rank == world - 1:
        print(step, output.mean().item(), flush=True)
torch.accelerator.synchronize()
dist.destroy_process_group()
