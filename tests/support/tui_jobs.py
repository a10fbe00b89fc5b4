"""Small jobs with one fault each, for the terminal UI. The line to blame ends in `# here`."""

from support.jobs import record_ranks

_TRAINING = """
import time

import torch
import torch.distributed as dist

kept = []


{fault}


def main(rank, world_size):
    model = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    groups = [dist.new_group(group_desc=name) for name in ("text", "image")]
    for step in range(60):
        model(torch.randn(16, 32)).square().mean().backward()
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
        optimizer.step()
        optimizer.zero_grad()
        after_step(rank == 1, step, groups)
"""

_FAULTS = {
    "mismatch": """
def after_step(is_odd, step, groups):
    stats = torch.ones(8)
    if is_odd and step == 6:
        dist.all_gather([torch.empty(8) for _ in range(dist.get_world_size())], stats)  # here
    else:
        dist.all_reduce(stats)
""",
    "stall": """
def after_step(is_odd, step, groups):
    if is_odd and step == 6:
        time.sleep(3600)  # here
""",
    "deadlock": """
def after_step(is_odd, step, groups):
    if is_odd and step == 6:
        dist.all_reduce(torch.ones(8), group=groups[1])  # here
    for group in groups:
        dist.all_reduce(torch.ones(8), group=group)
""",
    "leak": """
def after_step(is_odd, step, groups):
    scores = torch.ones(1 << 19)  # here
    if is_odd:
        kept.append(scores)
""",
}


FINE_TUNE = """
import os
import time

import torch
import torch.distributed as dist

import rankscope

begun = []


def longest_pause():
    # However busy the machine is, no other step was nearly as slow.
    return max(1, 4 * max(later - earlier for earlier, later in zip(begun[3:], begun[4:])))


def fetch_batch(rank, step):
    begun.append(time.monotonic())
    time.sleep(0.01)
    if rank == 1 and step == 33:
        time.sleep(longest_pause())  # here
    if rank == 1 and os.path.exists("stall"):
        time.sleep(3600)  # stalls
    return torch.randn(16, 32) + rank


def main(rank, world_size):
    if os.path.exists("crash"):
        raise KeyError("learning_rate")
    layers = [torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.ReLU()) for _ in range(3)]
    model = torch.nn.Sequential(*layers)
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(int(os.environ.get("STEPS", 38))):
        with rankscope.span("train"):
            batch = fetch_batch(rank, step)
            with torch.profiler.record_function("forward"):
                loss = model(batch).square().mean()  # forward
            loss.backward()
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
        optimizer.step()
        optimizer.zero_grad()
        if step % 15 == 14:
            with torch.no_grad():
                model(torch.randn(512, 32))
        if step % 50 == 22:
            torch.save(model.state_dict(), f"model{rank}.pt")
"""


def record_fine_tune(folder):
    """Attempt 1 crashes at once. Attempt 2 evaluates, saves, and is slow on rank 1 in step 33."""
    for name in ("crash", "resume"):
        (folder / name).touch()
        job = record_ranks(folder, FINE_TUNE, "--sanitize", "training")
        (folder / name).unlink()
        (folder / "store").unlink(missing_ok=True)
    return job


def record_fault(folder, kind):
    source = _TRAINING.format(fault=_FAULTS[kind].strip())
    options = () if kind == "leak" else ("--hang-after", "3", "--abort-on-hang")
    return record_ranks(folder, source, *options, ranks=3)
