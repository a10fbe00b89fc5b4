"""A training loop that records itself. Its data loader is the slow part.

$ python examples/profiled_loop.py
$ rankscope summary dumps
$ rankscope export dumps -o trace.pftrace
"""

import time

import torch
from torch import nn

import rankscope


class SlowDataset(torch.utils.data.Dataset):
    def __len__(self):
        return 320

    def __getitem__(self, index):
        time.sleep(0.002)  # as if it decoded an image
        return torch.randn(64), index % 10


model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))
optimizer = torch.optim.AdamW(model.parameters())

with rankscope.profile("dumps"):
    for inputs, labels in torch.utils.data.DataLoader(SlowDataset(), batch_size=8):
        with rankscope.span("forward"):
            loss = nn.functional.cross_entropy(model(inputs), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
