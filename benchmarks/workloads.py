"""The training steps on which overheads are measured, and a recording that is past its start."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from measuring import step_seconds
from torch import nn

import rankscope
from rankscope import sessions

SAMPLING_PERIOD = 53
_LAYERS, _WIDTH, _TOKENS = 2, 64, 16
_EARLY_STEPS = 100
"""Of each recording. They are sampled more often."""
_SETTLING_STEPS = 5000
"""Of a dump. Memory is read more often in them."""


def transformer_step(at_least_seconds: float) -> Callable[[], None]:
    """One AdamW step of a small transformer, with the smallest batch that takes that long here."""
    batch_size = 1
    while True:
        step = _training_step(_transformer(), batch_size)
        if min(step_seconds(step, 1) for _ in range(4)) >= at_least_seconds:
            return step
        batch_size = int(batch_size * 1.15) + 1


def ddp_transformer_step(batch_size: int) -> Callable[[], None]:
    """With buckets so small that it has about as many as a large model."""
    model = nn.parallel.DistributedDataParallel(_transformer(), bucket_cap_mb=0.001)
    return _training_step(model, batch_size)


@contextlib.contextmanager
def settled_recording(folder: str, step: Callable[[], object]) -> Iterator[None]:
    """As in the middle of a long job, just after a sampled step."""
    with rankscope.profile(folder):
        session = sessions.current
        assert session
        step()
        # Unlike `recording.step`, this leaves the counting to the optimizer, as in most jobs.
        for _ in range(max(_EARLY_STEPS, _SETTLING_STEPS - session.recorder.step)):
            session.finish_step()
        session.finish_step((session.recorder.step // SAMPLING_PERIOD + 1) * SAMPLING_PERIOD + 1)
        yield


def _transformer() -> nn.Module:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(_WIDTH, 4, 4 * _WIDTH, dropout=0.0, batch_first=True)
    return nn.TransformerEncoder(layer, _LAYERS, enable_nested_tensor=False)


def _training_step(model: nn.Module, batch_size: int) -> Callable[[], None]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    batch = torch.randn(batch_size, _TOKENS, _WIDTH)

    def step() -> None:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    return step
