"""Every step's outputs are kept for a metric, so memory grows until the job dies of it.

$ rankscope run --sanitize leaks -- python examples/leak.py
"""

import torch

model = torch.nn.Linear(16, 1024)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
predictions = []

for _ in range(200):
    outputs = model(torch.randn(128, 16))
    outputs.square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    predictions.append(outputs.detach().clone())
