"""The jobs of test_gpu.py. `python gpu_jobs.py NAME` prints what the job saw, as JSON."""

import json
import os
import statistics
import sys
import time
from collections import Counter
from pathlib import Path

import torch
import torch.distributed as dist

import rankscope
from rankscope.core.model.collectives import State
from rankscope.core.model.tables import UNKNOWN

SPIN_CYCLES = 10**10  # five seconds or more
SOAK_S = 30


def training(width=256):
    layers = [torch.nn.Linear(width, width), torch.nn.GELU(), torch.nn.Linear(width, width)]
    model = torch.nn.Sequential(*layers).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    batch = torch.randn(width, width, device="cuda")

    def step():
        model(batch).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(3):
        step()
    torch.cuda.synchronize()
    return step


def eventually(condition, seconds=4):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return bool(condition())


def states(folder):
    return rankscope.load(folder).ranks[0].collectives["state"].tolist()


def tracing():
    step = training()
    with rankscope.profile("alone", detail="always"):
        step()
    with rankscope.profile("sampled"):
        for _ in range(60):
            step()
    with rankscope.profile("forked", detail="always"):
        list(torch.utils.data.DataLoader(range(4), num_workers=2, multiprocessing_context="fork"))
        step()
    soak = replay_graphs()
    with rankscope.profile("shared", detail="always"):
        step()
        with torch.profiler.profile() as profiler:
            step()
        step()
    profiler.export_chrome_trace("theirs.json")
    events = json.loads(Path("theirs.json").read_text())["traceEvents"]
    return {"kernels": Counter(one["name"] for one in events if one.get("cat") == "kernel"), **soak}


def replay_graphs():
    numbers, graph, replays = torch.ones(8, device="cuda"), torch.cuda.CUDAGraph(), 0
    with rankscope.profile("graphs", detail="always"):
        with torch.cuda.graph(graph):
            for _ in range(500):
                numbers.neg_()
        began, free_early = time.monotonic(), None
        while time.monotonic() < began + SOAK_S:
            graph.replay()
            torch.cuda.synchronize()
            replays += 1
            if free_early is None and time.monotonic() > began + 2:
                free_early = torch.cuda.mem_get_info()[0]
        leak = free_early - torch.cuda.mem_get_info()[0]
    return {"graph_kernels": 500 * replays, "graph_leak": leak}


def spinning():
    def is_in_dump():
        run = rankscope.load("spinning")
        events = run.ranks[0].device_events
        return any("spin" in run.strings[name] for name in events["name"][events["end"] == UNKNOWN])

    torch.cuda._sleep(1)
    with rankscope.profile("spinning", detail="always", hang_after=1):
        torch.cuda._sleep(SPIN_CYCLES)
        seen = eventually(is_in_dump) and not torch.cuda.current_stream().query()
        torch.cuda.synchronize()
    return {"seen_while_spinning": seen}


def asserting():
    table, index = torch.ones(4, 4, device="cuda"), torch.tensor([99], device="cuda")
    try:
        with rankscope.profile("asserting", detail="always"):
            rows, line = table[index], sys._getframe().f_lineno
            rows.sum().item()
    except RuntimeError:
        return {"line": line}
    return {}


def leaking():
    kept = []
    try:
        with rankscope.profile("leaking", detail="off") as recording:
            for _ in range(60):
                kept.append((torch.ones(1 << 20, device="cuda"), sys._getframe().f_lineno))
                recording.step()
            torch.empty(1 << 45, device="cuda")
    except torch.OutOfMemoryError:
        return {"line": kept[0][1]}
    return {}


def counters():
    with rankscope.profile("counters", detail="off"):
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
        numbers = torch.ones(8, device="cuda")
        torch.cuda._sleep(1)
        dist.all_reduce(numbers)
        eventually(lambda: states("counters") == [State.DONE])
        torch.cuda._sleep(SPIN_CYCLES)
        dist.all_reduce(numbers)
        time.sleep(1)  # several rounds of the watchdog, in which it must not finish
        behind = states("counters")
        torch.cuda.synchronize()
        eventually(lambda: states("counters") == [State.DONE] * 2)
        seen = {"behind": behind, "after": states("counters")}
        dist.destroy_process_group()
    return seen


def plugin():
    torch.multiprocessing.spawn(plugin_rank, nprocs=2)
    return json.loads(Path("plugin.json").read_text())


def plugin_rank(rank):
    """Rank 1 stays away until rank 0 has seen itself hang."""
    torch.cuda.set_device(rank % torch.cuda.device_count())
    store, folder = dist.FileStore("store", 2), f"plugin{rank}"
    with rankscope.profile(folder, detail="off"):
        dist.init_process_group("nccl", store=store, rank=rank, world_size=2)
        numbers = torch.ones(1 << 16, device="cuda")
        dist.all_reduce(numbers)
        torch.cuda.synchronize()
        if rank == 1:
            store.wait(["seen"])
        dist.all_reduce(numbers)
        dist.all_reduce(numbers)
        if rank == 0:
            eventually(lambda: State.STARTED in states(folder))
            seen = {"hung": states(folder)}
            store.set("seen", "")
            torch.cuda.synchronize()
            eventually(lambda: states(folder) == [State.DONE] * 3)
            rows = rankscope.load(folder).ranks[0].collectives
            seen.update(after=states(folder), timed=bool((rows["end"] > rows["start"]).all()))
            Path("plugin.json").write_text(json.dumps(seen))
        torch.cuda.synchronize()
        dist.destroy_process_group()


def overhead():
    """Against the time before CUPTI was first attached, since that alone may cost something."""
    step = training(4096)

    def seconds():
        rounds = []
        for _ in range(5):
            began = time.perf_counter()
            for _ in range(53):  # each round has one sampled step
                step()
            torch.cuda.synchronize()
            rounds.append(time.perf_counter() - began)
        return statistics.median(rounds)

    plain, ratios = seconds(), {}
    for detail in ("sampled", "always"):
        with rankscope.profile(f"overhead-{detail}", detail=detail):
            ratios[detail] = seconds() / plain
    return {"step_ms": plain / 53 * 1e3, **ratios, "afterwards": seconds() / plain}


if __name__ == "__main__":
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    print(json.dumps(globals()[sys.argv[1]]()))
