"""The training step on which overheads are measured."""

from collections.abc import Callable

import torch
from measuring import step_seconds
from torch import nn

_LAYERS, _WIDTH, _TOKENS = 2, 64, 16


def transformer_step(at_least_seconds: float) -> Callable[[], None]:
    """One AdamW step of a small transformer, with the smallest batch that takes that long here."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(_WIDTH, 4, 4 * _WIDTH, dropout=0.0, batch_first=True)
    model = nn.TransformerEncoder(layer, _LAYERS, enable_nested_tensor=False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    batch = torch.randn(1, _TOKENS, _WIDTH)

    def step() -> None:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    while min(step_seconds(step, 1) for _ in range(4)) < at_least_seconds:
        batch = torch.randn(int(len(batch) * 1.2) + 1, _TOKENS, _WIDTH)
    return step
