"""For overhead.py: takes one turn of the workload on each line of input, and prints its time."""

import contextlib
import sys
import time

import gpu
import torch

import rankscope

STEPS_IN_A_TURN = 53  # so each turn has one sampled step
LAYERS = 24 if gpu.device.type == "cuda" else 1

mode = sys.argv[1]
step = gpu.trainer(gpu.network(LAYERS))
graph = gpu.captured(gpu.trainer(gpu.network(LAYERS)))
workloads = {"launch-bound": step, "graph replay": graph.replay}
if mode == "after_profile":
    with rankscope.profile("dumps", detail="always"):
        step()

for line in sys.stdin:
    work = workloads[line.strip()]
    with torch.profiler.profile() if mode == "torch_profiler" else contextlib.nullcontext():
        began = time.perf_counter()
        for _ in range(STEPS_IN_A_TURN):
            work()
        gpu.synchronize()
        seconds = time.perf_counter() - began
    print(seconds, flush=True)
