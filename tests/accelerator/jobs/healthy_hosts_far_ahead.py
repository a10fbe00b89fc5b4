"""ranks=3 kind=healthy abort=yes

Nobody reads a result. For longer than --hang-after, the hosts stand in a full launch queue.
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

for _ in range(150):
    batch = torch.randn(16, 32).to(device, non_blocking=True)
    accelerator.kernel(0.1)
    loss = model(batch).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
torch.accelerator.synchronize()
dist.destroy_process_group()
