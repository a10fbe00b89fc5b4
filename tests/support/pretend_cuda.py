"""Tells the CPU build of torch, inside a job, that it has CUDA, CUPTI and NCCL's counters."""

import ctypes
import os

import torch
import torch.distributed as dist

from rankscope import catalog, sessions
from rankscope.core.capture import torch_support
from rankscope_flight_recorder.capture.nccl_counters import NcclCounters


def pretend_cupti(version="13.0", *, is_initialized=True):
    """Returns the function through which the job drives the stand-in CUPTI."""
    torch.version.cuda = version
    torch_support._DRIVER_DEVICES = (os.devnull,)
    torch.cuda.is_initialized = lambda: is_initialized
    ctypes.CDLL(os.environ["STANDIN_DRIVER"])
    standin = ctypes.CDLL(os.environ["STANDIN_CUPTI"]).standin
    pretend_graphs()
    restart_sources()
    return lambda command: standin(command.encode())


def pretend_graphs(on_capture=lambda graph, is_capturing: None, on_replay=lambda graph: None):
    """Fills in the empty base of torch.cuda.CUDAGraph. torch's Python above it stays real."""
    base = torch._C._CUDAGraph

    def set_capturing(graph, is_capturing):
        torch.cuda.is_current_stream_capturing = lambda: is_capturing
        on_capture(graph, is_capturing)

    base.__new__ = lambda graph_class, *_, **__: object.__new__(graph_class)
    base.__init__ = lambda *_, **__: None
    base.capture_begin = lambda graph, *_, **__: set_capturing(graph, True)
    base.capture_end = lambda graph: set_capturing(graph, False)
    base.replay = on_replay
    base.reset = lambda graph: None
    torch.cuda.is_current_stream_capturing = lambda: False


def pretend_graphs_on(accelerator, after_replay=lambda: None):
    """Graphs of `accelerator.kernel` and `dist.all_reduce`. A replay bypasses the dispatcher."""
    kernel, all_reduce = accelerator.kernel, dist.all_reduce

    def replay_all_reduce(tensor):
        options = dist.AllreduceOptions()
        options.asyncOp = False
        dist.group.WORLD._get_backend(tensor.device).allreduce([tensor], options)

    def on_capture(graph, is_capturing):
        torch.get_device_module(
            accelerator.device
        ).is_current_stream_capturing = torch.cuda.is_current_stream_capturing
        accelerator.kernel, dist.all_reduce = kernel, all_reduce
        if is_capturing:
            graph.nodes = []

            def capture_all_reduce(tensor):
                graph.nodes.append((replay_all_reduce, tensor))
                all_reduce(tensor)

            accelerator.kernel = lambda seconds: graph.nodes.append((kernel, seconds))
            dist.all_reduce = capture_all_reduce

    def on_replay(graph):
        for function, argument in graph.nodes:
            function(argument)
        after_replay()

    pretend_graphs(on_capture, on_replay)


class CountingBackend:
    """The counters behind it are the real ones of gloo. It is not called ProcessGroupNCCL."""

    uid = 0

    def __init__(self, group):
        self._get_sequence_number_for_group = group._get_sequence_number_for_group


def pretend_nccl(backend=CountingBackend):
    """Returns the stand-in libtorch_cuda."""
    NcclCounters._backend = lambda self, group: backend(group)
    dist.is_nccl_available = lambda: True
    library = ctypes.CDLL(os.environ["STANDIN_TORCH_CUDA"])
    restart_sources()
    return library


def restart_sources():
    """Under `rankscope run` they have already found that there is no CUDA."""
    if session := sessions.current:
        session.start(session.settings, catalog.sources())
