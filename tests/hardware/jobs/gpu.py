"""What the jobs share. Each function that needs a GPU has its double in rehearsal.py."""

import json
import os
import time
from collections import Counter
from pathlib import Path

import accelerator
import torch
from accelerator import device

import rankscope

module = torch.get_device_module(device)
synchronize = module.synchronize
counted_device = device
"""One whose allocations rankscope counts."""


def join(**options):
    os.environ.setdefault("RANK", "0")
    os.environ.setdefault("WORLD_SIZE", "1")
    return accelerator.join(**options)[0]


def report(**facts):
    if os.environ.get("RANK", "0") == "0":
        Path("facts.json").write_text(json.dumps(facts))


def eventually(condition, seconds=4):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return bool(condition())


def own_states():
    """Of this rank's collectives, as its dump now has them."""
    rank = rankscope.load("dumps").ranks[int(os.environ.get("RANK", 0))]
    return rank.collectives["state"].tolist()


def network(layers=2, width=64):
    torch.manual_seed(0)
    pairs = [(torch.nn.Linear(width, width), torch.nn.Tanh()) for _ in range(layers)]
    return torch.nn.Sequential(*(layer for pair in pairs for layer in pair)).to(device)


def batch(width=64):
    return torch.randn(16, width).to(device, non_blocking=True)


def trainer(model):
    """A function that takes one step, on the same batch each time."""
    optimizer, inputs = torch.optim.SGD(model.parameters(), lr=0.1), batch()

    def step():
        loss = model(inputs).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def captured(body):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            body()
    synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        body()
    return graph


def compiled(model):
    return torch.compile(model, mode="reduce-overhead")


def forbid_synchronisations():
    torch.cuda.set_sync_debug_mode("error")


def free_bytes():
    return torch.cuda.mem_get_info()[0]


def has_allocator_history():
    return bool(getattr(torch._C, "_cuda_isHistoryEnabled", bool)())


def kernels_seen_by_torch_profiler(work):
    with torch.profiler.profile() as profiler:
        work()
        synchronize()
    profiler.export_chrome_trace("theirs.json")
    events = json.loads(Path("theirs.json").read_text())["traceEvents"]
    return Counter(event["name"] for event in events if event.get("cat") == "kernel")


def expect_tracing():
    """For the jobs that trace kernels."""


if device.type != "cuda":
    import rehearsal

    rehearsal.stand_in(globals())
