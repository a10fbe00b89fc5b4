"""The jobs of request_checks.py that trace kernels and collectives."""

import subprocess
import sys
import time

import accelerator
import gpu
import torch
import torch.distributed as dist

import rankscope
from rankscope.core.model.collectives import State
from rankscope.core.model.tables import UNKNOWN

gpu.expect_tracing()


def beside_torch_profiler():
    step = gpu.trainer(gpu.network())
    for _ in range(3):
        step()
    with rankscope.profile("alone", detail="always"):
        step()
    with rankscope.profile("forked", detail="always"):
        list(torch.utils.data.DataLoader(range(4), num_workers=2, multiprocessing_context="fork"))
        step()
    with rankscope.profile("shared", detail="always"):
        step()
        kernels = gpu.kernels_seen_by_torch_profiler(step)
        step()
    gpu.report(kernels=kernels)


def windows():
    step = gpu.trainer(gpu.network())
    for _ in range(45):
        accelerator.kernel(0.02)
        step()
    gpu.synchronize()


def command():
    step = gpu.trainer(gpu.network())
    step().item()
    words = [sys.executable, "-m", "rankscope", "kernels", "dumps", "--wait", "60"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as asking:
        while asking.poll() is None:
            step().item()
            time.sleep(0.01)
        gpu.report(status=asking.returncode, output=asking.stdout.read())


def endless_graph():
    values = gpu.batch()
    graph = gpu.captured(lambda: [values.neg_() for _ in range(500)])
    graph.replay()
    gpu.synchronize()
    free_early, deadline = gpu.free_bytes(), time.monotonic() + 10
    while time.monotonic() < deadline:
        graph.replay()
        gpu.synchronize()
        time.sleep(0.01)
    gpu.report(lost_bytes=free_early - gpu.free_bytes())


def spinning():
    def is_in_dump():
        run = rankscope.load("spinning")
        events = run.ranks[0].device_events
        return any("spin" in run.strings[name] for name in events["name"][events["end"] == UNKNOWN])

    accelerator.kernel(0.001)
    with rankscope.profile("spinning", detail="always", hang_after=1):
        accelerator.kernel(6)
        is_seen = gpu.eventually(is_in_dump) and not gpu.module.current_stream().query()
        gpu.synchronize()
    gpu.report(seen_while_spinning=is_seen)


def asserting():
    """The host sleeps, so NCCL's watchdog meets the error and aborts."""
    gpu.join()
    table, index = gpu.batch(), torch.tensor([99]).to(gpu.device)
    dist.all_reduce(table)
    accelerator.kernel(0.001)
    if gpu.device.type == "cuda":  # CUDA loads a kernel at its first launch, which waits
        table[torch.zeros_like(index)]
    accelerator.kernel(1)
    table[index]  # <- asserting
    dist.all_reduce(table)
    time.sleep(60)


def plugin():
    """Rank 1 stays away until rank 0 has seen itself hang."""
    rank, values = gpu.join(), torch.ones(1 << 16).to(gpu.device)
    store = dist.distributed_c10d._get_default_store()
    dist.all_reduce(values)
    gpu.synchronize()
    if rank == 1:
        store.wait(["seen"])
    dist.all_reduce(values)
    dist.all_reduce(values)
    if rank == 0:
        gpu.eventually(lambda: State.STARTED in gpu.own_states())
        hung = gpu.own_states()
        store.set("seen", "")
        gpu.eventually(lambda: gpu.own_states() == [State.DONE] * 3)
        gpu.report(hung=hung, after=gpu.own_states())
    gpu.captured(lambda: dist.all_reduce(values)).replay()
    dist.all_reduce(values)
    gpu.synchronize()
