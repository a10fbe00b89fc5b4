"""One process records several small jobs, each into a folder of its own."""

import json
import sys
from collections import Counter

import numpy as np
import pytest
from support.jobs import run_script
from support.torch_release import RELEASE

import rankscope
from rankscope.core.model.tables import SpanKind
from rankscope_profiler.notes import Recompile

JOB = """
import collections, ctypes, json, os, signal, threading, traceback
import torch, rankscope
from torch import nn
from torch.utils.checkpoint import checkpoint

class Double(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * 2
    @staticmethod
    def backward(context, gradient):
        return gradient.mul(2)  # custom backward

class Head(nn.Module):
    def forward(self, x):
        return Double.apply(x).tanh()  # head

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.ReLU())
        self.gate = nn.Sigmoid()
        self.head = Head()
    def forward(self, x):
        return self.head(checkpoint(self.gate, self.layers(x), use_reentrant=True))

model, x, facts = Net(), torch.ones(2, 4), {}
optimizer = torch.optim.AdamW(model.parameters())

def step():
    loss = model(x).sum()  # loss
    loss.backward()  # backward
    optimizer.step()
    optimizer.zero_grad()

has_callbacks = ctypes.CDLL("libtorch_cpu.so")._ZN2at18hasGlobalCallbacksEv
has_callbacks.restype = ctypes.c_bool

def counts(profiler):
    events = profiler.profiler.kineto_results.events()
    return collections.Counter(one.name() for one in events if one.scope() != 7)  # a user's

step()
with rankscope.profile("ours_first", detail="always"), torch.profiler.profile() as theirs:
    step()
facts["ours_first"] = counts(theirs)
with torch.profiler.profile() as theirs, rankscope.profile("theirs_first", detail="always"):
    step()
facts["theirs_first"] = counts(theirs)
with rankscope.profile("after", detail="always"):
    with torch.profiler.profile():
        pass
    step()
    facts["callbacks_inside"] = has_callbacks()
step()
facts["callbacks_afterwards"] = has_callbacks()

layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
convolutions = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2))
for name, network, batch in (
    ("transformer", nn.TransformerEncoder(layer, 2), torch.ones(2, 5, 8)),
    ("convolutions", convolutions, torch.ones(2, 3, 8, 8)),
    ("recurrent", nn.Sequential(nn.Embedding(9, 4), nn.GRU(4, 4)), torch.ones(3, 2).long()),
):
    adam = torch.optim.Adam(network.parameters())
    with rankscope.profile(name, detail="always"), torch.profiler.profile() as theirs:
        network(batch)[0].sum().backward()
        adam.step()
    facts[name] = counts(theirs)

for detail in ("sampled", "off"):
    with rankscope.profile(detail, detail=detail) as recording:
        for _ in range(60):
            x.neg()
            recording.step()

def on_own_thread(module, forwards_done):
    loss = module(torch.ones(2, requires_grad=True)).sum()
    forwards_done.wait()
    loss.backward()

with rankscope.profile("threads", detail="always"):
    barrier = threading.Barrier(2)
    threads = [
        threading.Thread(target=on_own_thread, args=(module, barrier))
        for module in (nn.Tanh(), nn.Sigmoid())
    ]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]

with rankscope.profile("short_lived", detail="always"):
    for _ in range(20):
        nn.Tanh()(x)
        nn.Sigmoid()(x)
    if (child := os.fork()) == 0:
        x.cos()
        os._exit(0)
    os.waitpid(child, 0)

class Layer(nn.Module):
    def __init__(self, rotary):
        super().__init__()
        self.rotary = rotary
    def forward(self, x):
        return self.rotary(x)

rotary = nn.Sequential(nn.Tanh())
llama = nn.Sequential(Layer(rotary), Layer(rotary), Layer(rotary))
with rankscope.profile("shared", detail="always"):
    for _ in range(2):
        llama(torch.ones(2, requires_grad=True)).sum().backward()

with rankscope.profile("shapes", detail="always"):
    torch.nn.functional.linear(x.bfloat16(), torch.ones(3, 4, dtype=torch.bfloat16))
    torch.ones([1] * 9, dtype=torch.bool).logical_not()
    torch.eye(2).to_sparse().neg()
    for length in range(9000):
        torch.empty(length, dtype=torch.int8, device="meta").detach()

with rankscope.profile("some_shapes", detail="always") as recording:
    for _ in range(10):
        x.neg()
        recording.step()

with rankscope.profile("no_steps", detail="always"):
    plain = torch.ones(2)
    for _ in range(270_000):
        plain.neg_()

def frames_of_failed_backward():
    loss = torch.ones(2, requires_grad=True).sum()
    loss.register_hook(lambda _: 1 / 0)
    try:
        loss.backward()
    except ZeroDivisionError as error:
        return [frame.name for frame in traceback.extract_tb(error.__traceback__)]

facts["tracebacks"] = [frames_of_failed_backward()]
with rankscope.profile("failed_backward"):
    facts["tracebacks"].append(frames_of_failed_backward())

class Interrupting(dict):
    def items(self):
        signal.raise_signal(signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored
interrupted = nn.Tanh()
vars(interrupted)["_modules"] = Interrupting()
with rankscope.profile("interrupted", detail="always"):
    try:
        interrupted(x)
        x.neg()
    except KeyboardInterrupt:
        facts["interrupted"] = True

from torch._dynamo.testing import CompileCounter
with rankscope.profile("compiled", detail="sampled") as recording:
    torch.compiler.reset()
    backend = CompileCounter()
    compiled = torch.compile(Head(), backend=backend, fullgraph=True, dynamic=False)
    for _ in range(55):
        compiled(x)  # compiled
        recording.step()
    facts["compiles"] = backend.frame_count
    compiled(torch.ones(3))
print(json.dumps(facts))
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    job = run_script(tmp_path_factory.mktemp("operators"), JOB)
    assert job.status == 0, job.stderr
    return job


def recorded(job, folder):
    run = rankscope.load(job.script.parent / folder)
    assert [gap.text for gap in run.gaps if "operators" in gap.text] == []
    return run, run.ranks[0].operators


def named(run, rows, name):
    return rows[[run.strings[one] == name for one in rows["name"]]]


def modules(run, rows, name):
    return [run.strings[one] for one in named(run, rows, name)["module"]]


def lines(job, run, rows):
    own = [[one for one in run.stacks[row] if one.file == str(job.script)] for row in rows["stack"]]
    return {frames[0].line for frames in own}


@pytest.mark.parametrize(
    "order", ["ours_first", "theirs_first", "transformer", "convolutions", "recurrent"]
)
def test_counts_equal_those_of_torch_profiler(job, order):
    run, rows = recorded(job, order)
    assert len(rows) > 100
    assert Counter(run.strings[name] for name in rows["name"]) == json.loads(job.stdout)[order]


def test_recording_outlasts_torch_profiler_and_ends_with_the_context(job):
    _, rows = recorded(job, "after")
    assert len(rows) == sum(json.loads(job.stdout)["ours_first"].values())
    assert np.all(rows["end"] >= rows["start"])
    facts = json.loads(job.stdout)
    assert (facts["callbacks_inside"], facts["callbacks_afterwards"]) == (True, False)


def test_operators_have_their_module_and_line(job):
    run, rows = recorded(job, "after")
    assert modules(run, rows, "aten::addmm") == ["Net.layers.0"]
    assert modules(run, rows, "aten::sigmoid") == ["Net.gate"] * 2
    assert modules(run, rows, "aten::tanh") == ["Net.head"]
    assert lines(job, run, named(run, rows, "aten::tanh")) == {job.line("# head")}
    assert set(modules(run, rows, "aten::addcdiv_")) == {""}


def test_backward_nodes_have_the_module_and_line_of_their_forward(job):
    run, rows = recorded(job, "after")
    for name, module in {
        "AddmmBackward0": "Net.layers.0",
        "autograd::engine::evaluate_function: AddmmBackward0": "Net.layers.0",
        "aten::mm": "Net.layers.0",
        "ReluBackward0": "Net.layers.1",
        "SigmoidBackward0": "Net.gate",
        "DoubleBackward": "Net.head",
        "SumBackward0": "",
    }.items():
        assert modules(run, rows, name) == [module], name
    node, forward = named(run, rows, "TanhBackward0"), named(run, rows, "aten::tanh")
    assert node["kind"] == SpanKind.BACKWARD
    assert node["correlation"] == forward["correlation"] >= 0
    assert lines(job, run, node) == {job.line("# head")}
    assert lines(job, run, named(run, rows, "torch::autograd::AccumulateGrad")) == {
        job.line("# backward")
    }


def test_python_code_in_a_backward_node_has_its_own_line(job):
    run, rows = recorded(job, "after")
    in_head = named(run, rows, "aten::mul")[np.array(modules(run, rows, "aten::mul")) == "Net.head"]
    assert job.line("# custom backward") in lines(job, run, in_head)


def test_only_detailed_steps_are_recorded(job):
    assert recorded(job, "sampled")[1]["step"].tolist() == [0, 1, 2, 3, 6, 11, 18, 27, 38, 51]
    assert len(recorded(job, "off")[1]) == 0


def test_threads_whose_nodes_have_the_same_numbers_are_told_apart(job):
    run, rows = recorded(job, "threads")
    assert len(set(rows["thread"])) == 2
    assert modules(run, rows, "TanhBackward0") == ["Tanh"]
    assert modules(run, rows, "SigmoidBackward0") == ["Sigmoid"]


def test_a_module_at_a_dead_ones_address_has_its_own_name(job):
    run, rows = recorded(job, "short_lived")
    assert [run.strings[one] for one in rows["module"]] == ["Tanh", "Sigmoid"] * 20


def test_a_shared_module_is_billed_to_each_of_its_callers(job):
    run, rows = recorded(job, "shared")
    paths = [f"Sequential.{layer}.rotary.0" for layer in range(3)]
    assert modules(run, rows, "aten::tanh") == paths * 2
    assert modules(run, rows, "TanhBackward0") == paths[::-1] * 2


def test_operators_have_the_shapes_of_their_tensors_until_too_many_differ(job):
    run, rows = recorded(job, "shapes")

    def shapes(name):
        return [run.strings[text] for text in named(run, rows, name)["shapes"]]

    assert shapes("aten::linear") == ["bfloat16[2, 4] bfloat16[3, 4]"]
    assert shapes("aten::logical_not")[0] == "bool[1, 1, 1, 1, 1, 1, 1, 1, ...]"
    assert shapes("aten::neg")[0] == "float32[2, 2]"
    assert {"int8[8000]", ""} <= set(shapes("aten::detach"))
    assert [gap.text for gap in run.gaps if "shapes" in gap.text] == []


def test_always_takes_shapes_in_some_steps_only(job):
    _, rows = recorded(job, "some_shapes")
    assert (len(rows), rows["step"][rows["shapes"] != 0].tolist()) == (10, [0, 1, 8])


def test_a_long_job_without_steps_takes_shapes_for_a_small_share_of_its_operators(job):
    _, rows = recorded(job, "no_steps")
    assert 0.03 < np.mean(rows["shapes"] != 0) < 0.1


@pytest.mark.skipif(sys.version_info < (3, 11), reason="a bare raise restores the wrapper's frame")
def test_a_failed_backward_has_the_traceback_that_it_has_unrecorded(job):
    unrecorded, while_recorded = json.loads(job.stdout)["tracebacks"]
    assert "backward" in unrecorded and while_recorded == unrecorded


def test_ctrl_c_while_a_module_is_being_named_reaches_the_job(job):
    assert json.loads(job.stdout).get("interrupted")


def test_sampling_causes_no_compile(job):
    assert json.loads(job.stdout)["compiles"] == 1


@pytest.mark.skipif(RELEASE < (2, 9), reason="torch 2.4 does not announce its compiles")
def test_compiles_are_spans(job):
    run, rows = recorded(job, "compiled")
    spans = run.ranks[0].spans
    spans = spans[spans["kind"] == SpanKind.COMPILE]
    assert [(run.strings[one["name"]], one["step"]) for one in spans] == [
        ("compile forward", 0),
        ("recompile forward", 55),
    ]
    assert np.all(spans["end"] > spans["start"])
    (note,) = run.ranks[0].notes_of(Recompile)
    assert "mismatch" in note.guard
    assert run.stacks[note.stack][0].line == job.line("# head") - 1
    assert lines(job, run, spans[:1]) == {job.line("# compiled")}
    assert modules(run, rows, "aten::tanh") == ["Head"] * 10  # and none on fake tensors
