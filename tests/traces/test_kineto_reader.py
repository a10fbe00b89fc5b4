"""What the events of a torch.profiler trace become."""

import json

import pytest
from support.jobs import run_script
from support.kineto_traces import (
    BASE,
    START,
    annotation,
    interval,
    kernel,
    launch,
    memory,
    nanoseconds,
    operator,
    trace_text,
    training_step,
    write_trace,
)

import rankscope
from rankscope.core.model.frames import Frame
from rankscope.core.model.tables import HOST_DEVICE, UNKNOWN, DeviceKind, SpanKind, TimeFlag


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "trace.json"
        path.write_text(content if isinstance(content, str) else trace_text(content))
        run = rankscope.load(path)
        return run, run.ranks[0]

    return read


def by_name(run, rows):
    return {run.strings[row["name"]]: row for row in rows}


def test_each_event_lands_in_its_table(read):
    run, rank = read(training_step())
    kinds = {name: row["kind"] for name, row in by_name(run, rank.operators).items()}
    assert kinds == {
        "train.py(12): main": SpanKind.PYTHON,
        "Net_0": SpanKind.MODULE,
        "Linear_1": SpanKind.MODULE,
        "torch/nn/modules/linear.py(124): forward": SpanKind.PYTHON,
        "aten::addmm": SpanKind.OPERATOR,
        "AddmmBackward0": SpanKind.BACKWARD,
        "cudaLaunchKernel": SpanKind.RUNTIME,
        "cudaMemcpyAsync": SpanKind.RUNTIME,
    }
    assert rank.spans["kind"].tolist() == [SpanKind.DATA_LOADER, SpanKind.USER, SpanKind.OPTIMIZER]
    steps = rank.steps[["start", "end", "step", "detailed"]]
    assert steps.tolist() == [(nanoseconds(0), nanoseconds(1000), 3, 1)]
    memory = rank.memory[["time", "allocated", "reserved", "device", "step"]]
    assert memory.tolist() == [(nanoseconds(45), 512, 4096, 0, 3)]
    copy = by_name(run, rank.device_events)["Memcpy DtoH"]
    assert (copy["kind"], copy["bytes"], copy["stream"], copy["step"]) == (
        DeviceKind.COPY,
        64,
        7,
        3,
    )
    assert run.strings[rank.operators["name"][copy["launch"]]] == "cudaMemcpyAsync"
    assert (rank.process.pid, run.gaps) == (100, [])


def test_an_operator_knows_its_stack_its_module_and_its_backward_node(read):
    run, rank = read(training_step())
    operators = by_name(run, rank.operators)
    forward, backward = operators["aten::addmm"], operators["AddmmBackward0"]
    assert run.stacks[forward["stack"]] == (
        Frame("torch/nn/modules/linear.py", 124, "forward"),
        Frame("train.py", 12, "main"),
    )
    assert run.strings[forward["module"]] == "Net_0.Linear_1"
    assert forward["correlation"] == backward["correlation"] == 3
    assert backward["stack"] == 0


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("1712195518123456", 1712195518123456000),
        ("1712195518123456.789", 1712195518123456789),
        ("1712195518123456.7", 1712195518123456700),
        ("1712195518123456.7895", 1712195518123456790),
        ("1.712195518123456789e+15", 1712195518123456789),
        ('"1712195518123456.789"', 1712195518123456789),
    ],
)
def test_times_are_exact(read, written, expected):
    event = f'{{"ph": "X", "cat": "cpu_op", "name": "a", "tid": 1, "ts": {written}, "dur": 1e-3}}'
    _, rank = read(f'{{"traceEvents": [{event}]}}')
    assert rank.operators[["start", "end"]].tolist() == [(expected, expected + 1)]


def test_the_schema_of_2021(read):
    stack = "model.py(4): forward;<built-in method x>;train.py(9): <module>"
    changes = [{**memory(at, size, 0, device_type=0)} for at, size in ((1, -8), (2, 24), (3, -4))]
    for change in changes:
        del change["args"]["Total Allocated"], change["args"]["Total Reserved"]
    run, rank = read(
        [
            interval("Operator", "ProfilerStep#6", 0, 100, tid="100"),
            interval("Operator", "aten::mm", 10, 20, tid="100", Call_stack=stack),
            interval("Runtime", "cudaLaunchKernel", 12, 2, tid="100", correlation=5),
            interval("Kernel", "gemm", 20, 9, pid=1, tid="stream 14", correlation=5),
            *changes,
        ]
    )
    assert rank.steps["step"].tolist() == [6]
    assert [str(frame) for frame in run.stacks[rank.operators["stack"][0]]] == [
        "model.py:4 in forward",
        "train.py:9 in <module>",
    ]
    assert rank.device_events[["device", "stream", "launch"]].tolist() == [(1, 14, 1)]
    assert rank.memory[["device", "allocated"]].tolist() == [(HOST_DEVICE, n) for n in (0, 24, 20)]


def test_the_bare_list_of_the_autograd_profiler(read):
    common = {"name": "add", "ph": "X", "args": {}}
    events = [
        {**common, "ts": 0, "dur": 4.5, "tid": 1, "pid": "CPU functions"},
        {"name": "add", "ph": "s", "ts": 0, "id": 0, "cat": "cpu_to_cuda"},
        {**common, "ts": 2, "dur": 1.25, "tid": 0, "pid": "CUDA functions"},
    ]
    run, rank = read(json.dumps(events))
    assert rank.operators[["start", "end"]].tolist() == [(0, 4500)]
    assert rank.device_events[["start", "end", "flags"]].tolist() == [(2000, 3250, 0)]
    assert run.gaps == []


def test_the_kernels_of_a_graph_share_its_launch(read):
    kernels = [kernel(name, 7, start, 1) for name, start in (("a", 20), ("b", 30))]
    _, rank = read([launch(7, 10, "cudaGraphLaunch"), *kernels, kernel("queued", 2, 5, 1)])
    assert rank.device_events[["launch", "graph"]].tolist() == [(UNKNOWN, 0), (0, 1), (0, 1)]


def test_bad_device_times_are_flagged_and_reported(read):
    run, rank = read(
        [
            *(launch(number, 10 * number) for number in (1, 2, 3, 4)),
            kernel("zero", 1, -START, 0),
            kernel("early", 2, 15, 3),
            kernel("backwards", 3, 35, -2),
            kernel("wrapped", 4, 18446744073709551, 3),
            kernel("leftover", 9, -5_000_000, 3),
        ]
    )
    flags = {name: row["flags"] for name, row in by_name(run, rank.device_events).items()}
    assert flags == {
        "zero": TimeFlag.UNTIMED | TimeFlag.REPAIRED,
        "early": TimeFlag.BEFORE_LAUNCH | TimeFlag.REPAIRED,
        "backwards": TimeFlag.ENDS_BEFORE_START | TimeFlag.REPAIRED,
        "wrapped": TimeFlag.UNTIMED | TimeFlag.REPAIRED,
    }
    assert "dropped 1 GPU event from before the recording" in [gap.text for gap in run.gaps]
    assert rank.device_events["start"].min() > BASE


def test_an_operator_that_never_returned_is_open(read):
    _, rank = read([operator("aten::item", 10, -1), operator("aten::add", 12, 1)])
    assert rank.operators["end"].tolist() == [UNKNOWN, nanoseconds(13)]


def test_the_empty_marker_after_the_last_step_is_no_step(read):
    _, rank = read([*training_step(3), annotation("ProfilerStep#4", 1001, 20)])
    assert rank.steps["step"].tolist() == [3]


def test_events_of_unknown_kinds_are_counted(read):
    run, _ = read([operator("a", 0, 1), interval("novel", "b", 0, 1), interval("Trace", "c", 0, 1)])
    (gap,) = run.gaps
    assert gap.text.endswith("has 1 event of a kind that is not read (novel)")


PROFILED_JOB = """
import torch

model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
schedule = torch.profiler.schedule(wait=0, warmup=1, active=2, repeat=1)
options = {"schedule": schedule, "with_stack": True, "profile_memory": True}
with torch.profiler.profile(**options) as profiler:
    for _ in range(3):
        with torch.profiler.record_function('say "hi"'):
            model(torch.ones(2, 4)).sum().backward()
        optimizer.step()
        profiler.step()
profiler.export_chrome_trace("trace.json")
"""


def test_a_trace_that_torch_writes_here(tmp_path):
    assert run_script(tmp_path, PROFILED_JOB).status == 0
    run = rankscope.load(tmp_path / "trace.json")
    (rank,) = run
    names = [run.strings[name] for name in rank.operators["name"]]
    assert names.count("aten::addmm") == 2
    assert rank.steps["step"].tolist() == [1, 2]
    assert sum(run.strings[name].startswith("say ") for name in rank.spans["name"]) == 2
    addmm = by_name(run, rank.operators)["aten::addmm"]
    assert run.strings[addmm["module"]] == "Sequential_0.Linear_0"
    assert any(frame.file.endswith("job.py") for frame in run.stacks[addmm["stack"]])
    assert rank.memory["allocated"].max() > 0


def test_a_rank_is_stated_or_in_the_name(tmp_path):
    write_trace(tmp_path / "rank9.json", [operator("a", 0, 9, pid=1)], rank=2, world_size=8)
    write_trace(tmp_path / "node12_rank-5.1700000.json", [operator("a", 0, 9, pid=2)])
    run = rankscope.load(tmp_path)
    assert (sorted(run.ranks), run.world_size) == ([2, 5], 8)
