"""ranks=3 kind=healthy abort=yes

Only rank 0 reads the loss, so it alone issues its collectives late.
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

for step in range(90):
    batch = torch.randn(16, 32).to(device, non_blocking=True)
    accelerator.kernel(0.05)
    loss = model(batch).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if rank == 0:
        print(f"step {step} loss {loss:.4f}", flush=True)
torch.accelerator.synchronize()
dist.destroy_process_group()
