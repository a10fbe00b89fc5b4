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


def record_fault(folder, kind):
    source = _TRAINING.format(fault=_FAULTS[kind].strip())
    options = () if kind == "leak" else ("--hang-after", "3", "--abort-on-hang")
    return record_ranks(folder, source, *options, ranks=3)
