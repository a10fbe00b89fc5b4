"""Steps, evaluations and checkpoints of one real job, which plays a scene in each folder."""

import json

import pytest
from support.jobs import run_script

import rankscope
from rankscope.core.model.frames import user_frame
from rankscope.core.model.phase import Phase
from rankscope.core.model.tables import SpanKind
from rankscope.core.timing.phases import ordinary_steps, phases

SCENES = """
import copy, io, json, pickle, numpy, torch, rankscope
from rankscope._native import phases
from torch import nn

def network():
    return nn.Sequential(nn.Linear(80, 80), nn.Linear(80, 1))

def backward(model):
    model(torch.ones(2, 80)).sum().backward()

def sgd(parameters):
    return torch.optim.SGD(parameters, lr=1e-4)

with rankscope.profile("groups"):
    model = network()
    optimizer = sgd([{"params": layer.parameters()} for layer in model])
    groups = optimizer.param_groups
    for _ in range(5):
        backward(model)
        for group in groups:
            optimizer.param_groups = [group]
            optimizer.step()

with rankscope.profile("in_backward"):
    model = nn.Sequential(nn.Linear(80, 1), *(nn.Linear(1, 1) for _ in range(60)))
    optimizers = {parameter: sgd([parameter]) for parameter in model.parameters()}
    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(lambda ready: optimizers[ready].step())
    for _ in range(5):
        backward(model)

with rankscope.profile("chain"):
    model = network()
    chain = [sgd(layer.parameters()) for layer in model]
    for _ in range(5):
        backward(model)
        for optimizer in chain:
            optimizer.step()

with rankscope.profile("broken_chain"):
    for step in range(5):
        backward(model)
        for optimizer in chain[: 1 + (step % 2 == 0)]:
            optimizer.step()

with rankscope.profile("new_parameters"):
    optimizer = chain[0]
    for _ in range(5):
        layer = nn.Linear(80, 1)
        optimizer.param_groups[0]["params"] = list(layer.parameters())
        backward(layer)
        optimizer.step()

class Frozen(nn.Module):
    def __init__(self):
        super().__init__()
        self.base, self.head = nn.Linear(80, 80), network()

    def forward(self, batch):
        with torch.no_grad():
            batch = self.base(batch)
        return self.head(batch)

@torch.inference_mode()
def anything(model):
    model(torch.ones(2, 80))

with rankscope.profile("phases"):
    model, teacher = Frozen(), network()
    optimizer = sgd(model.parameters())
    for step in range(30):
        with torch.no_grad():
            teacher(torch.ones(2, 80))
        if step == 5:
            for _ in range(3):
                with torch.no_grad():  # evaluates
                    model(torch.ones(2, 80))
        if step == 7:
            anything(model)
        if step == 9:
            with torch.no_grad():
                model.base.weight.mul_(0.9)
            copy.deepcopy(model.state_dict())
            pickle.dumps([1, 2])
        if step == 10:
            torch.save(torch.ones(3), io.BytesIO())
            pickle.dumps(torch.ones(3))
        if step == 11:
            torch.save(model.state_dict(), io.BytesIO())  # saves
        if step == 13:
            pickle.dumps(model.state_dict())
        if step == 15:
            numpy.savez("state", **{key: own.numpy() for key, own in model.state_dict().items()})
        if step == 17:
            anything(model)
            torch.save(model, io.BytesIO())
        if step == 19:
            optimizer.step(lambda: backward(model))
        else:
            backward(model)
            optimizer.step()
    anything(model)

with rankscope.profile("late_module"):
    for step in range(8):
        with torch.no_grad():
            while step == 6 and not phases.is_evaluating():
                model(torch.ones(2, 80))
        backward(model)
        optimizer.step()

def without_gradients(batch):
    with torch.no_grad():
        return batch + 1

with rankscope.profile("harmless"):
    with torch.no_grad():
        pickled = pickle.loads(pickle.dumps([torch.no_grad(), torch.save, model.state_dict]))
    batch = torch.ones(1, requires_grad=True)
    whole = torch.compile(without_gradients, backend="eager", fullgraph=True)
    outputs = [function(batch) for function in (torch.jit.script(without_gradients), whole)]
print(json.dumps([pickled[1] is torch.save, [output.requires_grad for output in outputs]]))
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    job = run_script(tmp_path_factory.mktemp("job"), SCENES, env={"RANKSCOPE_DISABLE": "watcher"})
    assert job.status == 0, job.stderr
    return job


def scene(job, name):
    run = rankscope.load(job.script.parent / name)
    assert not run.gaps
    return run, run.ranks[0]


def steps_of(run, phase):
    rows = phases(run)[0]
    return rows["step"][rows["kind"] == phase].tolist()


@pytest.mark.parametrize(
    "name", ["groups", "in_backward", "chain", "broken_chain", "new_parameters"]
)
def test_an_update_is_one_step(job, name):
    assert scene(job, name)[1].steps["step"].tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(("name", "calls"), [("groups", 2), ("chain", 2), ("in_backward", 122)])
def test_a_step_ends_with_the_last_call_of_its_update(job, name, calls):
    spans = scene(job, name)[1].spans
    steps = spans["step"][spans["kind"] == SpanKind.OPTIMIZER].tolist()
    assert steps[-3 * calls :] == [2] * calls + [3] * calls + [4] * calls


def test_an_evaluation_runs_a_model_without_gradients_and_not_in_every_step(job):
    run, _ = scene(job, "phases")
    assert steps_of(run, Phase.EVALUATION) == [5, 7, 17, 30]


def test_a_checkpoint_serialises_or_writes_state(job):
    run, _ = scene(job, "phases")
    assert steps_of(run, Phase.CHECKPOINT) == [11, 13, 15, 17]


def test_a_phase_has_its_line(job):
    run, _ = scene(job, "phases")
    lines = {row["step"]: user_frame(run.stacks[row["stack"]]) for row in phases(run)[0]}
    assert (lines[5].line, lines[11].line) == (job.line("# evaluates"), job.line("# saves"))


def test_steps_with_a_phase_are_not_ordinary(job):
    run, rank = scene(job, "phases")
    ordinary = set(rank.steps["step"][ordinary_steps(run, rank.steps)].tolist())
    assert ordinary >= {9, 10, *range(19, 30)} and not ordinary & {0, 5, 7, 11, 13, 15, 17}


def test_a_long_stretch_is_probed_though_its_line_ran_no_module_before(job):
    assert steps_of(scene(job, "late_module")[0], Phase.EVALUATION) == [6]


def test_detailed_steps_spread_over_the_run(job):
    steps = scene(job, "phases")[1].steps
    assert steps["step"][steps["detailed"] == 1].tolist() == [0, 1, 2, 3, 6, 11, 18, 27]


def test_pickling_scripting_and_compiling_are_unchanged(job):
    assert json.loads(job.stdout) == [True, [False, False]]
