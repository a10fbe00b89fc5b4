"""Small traces in the shape that torch.profiler writes."""

import json

BASE = 1_735_632_360_000_000_000
START = 4_000_000_000
"""Microseconds after BASE from which the builders count."""


def interval(category, name, start, length, *, pid=100, tid=100, **arguments):
    """An underscore in an argument's name stands for a space."""
    return {
        "ph": "X",
        "cat": category,
        "name": name,
        "pid": pid,
        "tid": tid,
        "ts": START + start,
        "dur": length,
        "args": {key.replace("_", " "): value for key, value in arguments.items()},
    }


def operator(name, start, length, **more):
    return interval("cpu_op", name, start, length, **more)


def annotation(name, start, length, **more):
    return interval("user_annotation", name, start, length, **more)


def launch(correlation, start, name="cudaLaunchKernel", **more):
    return interval("cuda_runtime", name, start, 2, correlation=correlation, **more)


def kernel(name, correlation, start, length, *, stream=7, category="kernel", **more):
    place = {"pid": 0, "tid": stream, "device": 0, "stream": stream}
    return interval(category, name, start, length, correlation=correlation, **place, **more)


def all_reduce(correlation, start, end, *, elements=8, stream=20, **kernel_arguments):
    """An NCCL all-reduce whose kernel runs from `start` to `end`."""
    return [
        annotation("nccl:all_reduce", start - 8, 6, Input_Dims=[[elements]], Input_type=["float"]),
        launch(correlation, start - 6),
        kernel(
            "ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevKernelArgs)",
            correlation,
            start,
            end - start,
            stream=stream,
            **kernel_arguments,
        ),
    ]


def memory(time, change, allocated, device_type=1):
    arguments = {"Bytes": change, "Total Allocated": allocated, "Total Reserved": 4096}
    arguments |= {"Device Type": device_type, "Device Id": 0 if device_type else -1}
    place = {"pid": 100, "tid": 100, "ts": START + time}
    return {"ph": "i", "cat": "cpu_instant_event", "name": "[memory]", **place, "args": arguments}


def training_step(number=3, at=0):
    """One of each kind of event."""
    python = "python_function"
    return [
        annotation(f"ProfilerStep#{number}", at, 1000),
        annotation("enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", at + 1, 8),
        interval(python, "train.py(12): main", at + 10, 900),
        interval(python, "nn.Module: Net_0", at + 20, 200),
        interval(python, "nn.Module: Linear_1", at + 30, 100),
        interval(python, "torch/nn/modules/linear.py(124): forward", at + 31, 90),
        operator("aten::addmm", at + 40, 50, Sequence_number=number),
        launch(at + 1, at + 50),
        kernel("gemm", at + 1, at + 60, 30),
        memory(at + 45, 512, 512),
        operator("AddmmBackward0", at + 300, 40, tid=101, Sequence_number=number),
        launch(at + 2, at + 310, "cudaMemcpyAsync", tid=101),
        kernel("Memcpy DtoH", at + 2, at + 320, 5, category="gpu_memcpy", bytes=64),
        *all_reduce(at + 3, at + 400, at + 500),
        annotation("Optimizer.step#SGD.step", at + 600, 100),
    ]


def trace_text(events, rank=None, world_size=2, **metadata):
    """As in torch's files, some of the metadata comes last."""
    head = {"schemaVersion": 1, "deviceProperties": []}
    if rank is not None:
        head["distributedInfo"] = {"backend": "nccl", "rank": rank, "world_size": world_size}
    whole = {**head, "traceEvents": events, "baseTimeNanoseconds": BASE, **metadata}
    return json.dumps(whole, indent=1)


def write_trace(path, events, rank=None, **more):
    path.write_text(trace_text(events, rank, **more))
    return path


def nanoseconds(microseconds):
    """Where a time given to the builders lies in the run."""
    return BASE + (START + microseconds) * 1000
