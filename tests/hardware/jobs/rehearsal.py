"""Stands in for the GPU's part of gpu.py, on the emulated device and the stand-in CUPTI."""

import contextlib
import functools
from collections import Counter

import accelerator
import torch
from support.pretend_cuda import pretend_cupti, pretend_graphs_on
from torch.utils._python_dispatch import TorchDispatchMode

_LONG_KERNEL_S = 1


class Launches(TorchDispatchMode):
    """Each operator on the device is one kernel."""

    def __init__(self, cupti):
        super().__init__()
        self.cupti, self.counts = cupti, Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if args and torch.is_tensor(args[0]) and args[0].device == accelerator.device:
            if operator is torch.ops.aten.index.Tensor:  # the jobs index only to make a fault
                self.cupti("launch_endless index_kernel")
                return accelerator.faulty_kernel() or args[0]
            self.counts[operator.__name__] += 1
            self.cupti(f"launch {operator.__name__}")
        return operator(*args, **(kwargs or {}))


def stand_in(gpu):
    """Takes the globals of gpu.py. Its own functions still run, above the pretended torch.cuda."""
    pretend_graphs_on(accelerator)
    for name in ("Stream", "stream", "current_stream"):
        # A partial, because Dynamo refuses one function under two names.
        setattr(torch.cuda, name, functools.partial(getattr(gpu["module"], name)))
    torch.cuda.graph = _capturing
    torch.cuda.set_sync_debug_mode = lambda mode: None
    torch.cuda.mem_get_info = lambda: (0, 0)
    compile_model = torch.compile
    torch.compile = lambda model, mode: compile_model(model, backend="eager")
    gpu.update(
        counted_device=torch.device("cpu"), expect_tracing=functools.partial(_trace_with, gpu)
    )


@contextlib.contextmanager
def _capturing(graph):
    graph.capture_begin()
    yield
    graph.capture_end()


def _trace_with(gpu):
    cupti = pretend_cupti()
    launches = Launches(cupti)
    launches.__enter__()
    kernel, profile = accelerator.kernel, gpu["kernels_seen_by_torch_profiler"]

    def traced_kernel(seconds):
        cupti("launch_endless spin_kernel" if seconds > _LONG_KERNEL_S else "launch spin_kernel")
        kernel(seconds)

    def profiled(work):
        before = launches.counts.copy()
        return profile(work) + (launches.counts - before)

    accelerator.kernel = traced_kernel
    pretend_graphs_on(accelerator, lambda: cupti("replay 500"))
    gpu.update(kernels_seen_by_torch_profiler=profiled)
