"""The jobs of request_checks.py for the sanitizers."""

import gpu
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import rankscope


def train(model, steps, loss_of=None, after_step=lambda step: None):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(steps):
        loss = loss_of(step) if loss_of else model(gpu.batch()).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        after_step(step)
    gpu.synchronize()


def all_on_ddp():
    gpu.join()
    train(DistributedDataParallel(gpu.network()), 12)
    dist.destroy_process_group()


def all_on_compiled():
    train(gpu.compiled(gpu.network()), 8)


def nan():
    model, batches = gpu.network(), [gpu.batch() * (step != 3) for step in range(6)]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    gpu.forbid_synchronisations()
    for batch in batches:
        model(batch / batch.norm()).sum().backward()  # <- nan
        optimizer.step()


def nan_in_fp8():
    weight = torch.ones(64).to(gpu.device).requires_grad_()
    narrow = (gpu.batch() * 1e9).to(torch.float8_e5m2)  # <- nan_in_fp8
    (weight * narrow.float()).sum().backward()


def drift():
    rank, model = gpu.join(), DistributedDataParallel(gpu.network())

    def spoil(step):
        if (rank, step) == (1, 3):
            model.module[0].bias.data.mul_(0.5)  # <- drift

    train(model, 8, after_step=spoil)
    dist.barrier()
    dist.destroy_process_group()


def two_streams(*, waits, records):
    side, values = gpu.module.Stream(), torch.zeros(1 << 22, device=gpu.device)
    gpu.synchronize()
    for _ in range(3):
        values.add_(1)
        if waits:
            side.wait_stream(gpu.module.current_stream())
        with gpu.module.stream(side):
            values[1024:].sum()  # <- no_wait
        if records:
            values.record_stream(side)
        values = None
        values = torch.zeros(1 << 22, device=gpu.device)  # <- early_reuse
        gpu.synchronize()


def ordered_streams():
    two_streams(waits=True, records=True)
    values, written = gpu.batch(), torch.Event(gpu.device)
    values.add_(1)
    written.record()
    while not written.query():
        pass
    with gpu.module.stream(gpu.module.Stream()):
        values.sum().item()


def no_wait():
    two_streams(waits=False, records=True)


def early_reuse():
    two_streams(waits=True, records=False)


def kept_tensors():
    kept = []

    def keep(step):
        kept.append(torch.ones(1 << 18, device=gpu.counted_device))  # <- kept_tensors

    train(gpu.network(), 120, after_step=keep)


def descriptors():
    files = []

    def leave_open(step):
        files.append(open("log.txt", "a"))  # noqa: SIM115  # <- descriptors

    train(gpu.network(), 120, after_step=leave_open)


def stale_gradients():
    model = gpu.network()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(40):
        model(gpu.batch()).square().mean().backward()  # <- stale_gradients
        optimizer.step()  # <- stale_gradients
    gpu.synchronize()


def hashes():
    for folder, scale in (("first", 1), ("again", 1), ("changed", 2)):
        model = gpu.network()

        def loss_of(step, model=model, scale=scale):
            return model(gpu.batch() * (scale if step == 3 else 1)).square().mean()

        with rankscope.profile(folder, sanitize="training,hashes", detail="always"):
            train(model, 6, loss_of)
