"""Rank 1 waits for a batch that never comes, and rank 0 waits for rank 1.

$ rankscope run --hang-after 5 --abort-on-hang -- torchrun --nproc-per-node 2 examples/hang.py
"""

import queue

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

batches = queue.Queue()
for _ in range(7 if dist.get_rank() == 1 else 10):
    batches.put(torch.randn(8, 16))

for _ in range(10):
    batch = batches.get()
    model(batch).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
