"""`training` and `hashes` on the emulated accelerator, which has a GPU's timing."""

import json

import numpy as np
import pytest
from support.accelerator import PRELUDE
from support.jobs import run_script

import rankscope
from rankscope.core.model.values import step_values
from rankscope_sanitizer.hashes.analysis.comparison import compare_values

JOB = """
import gc, json, rankscope
from rankscope_sanitizer.tap.device_hash import device_hash, folded
gc.freeze()
join(0, 1)

def train(name, where, steps, swap=False, begin=lambda: None, end=torch.accelerator.synchronize):
    gc.collect()
    with rankscope.profile(name, sanitize=["training", "hashes"], detail="always"):
        torch.manual_seed(0)
        model = torch.nn.Linear(8, 2).to(where)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
        batches = torch.randn(steps, 4, 8).to(where)
        begin()
        for step in range(steps):
            batch = batches[step].flip(0) if swap and step == 2 else batches[step]
            optimizer.zero_grad(set_to_none=False)
            model(batch).square().mean().backward()
            if where == device:
                dist.all_reduce(model.weight.grad)
            optimizer.step()
        end()

train("host", "cpu", 4)
train("first", device, 4)
train("again", device, 4)
train("swapped", device, 4, swap=True)

outcomes = []
for dtype in (torch.float32, torch.bfloat16, torch.int64):
    tensor = (torch.randn(70, 64) * 100).to(dtype)
    flipped, exchanged = tensor.clone(), tensor.clone()
    flipped.view(torch.uint8)[40, 3] ^= 128
    exchanged[[0, 32]] = tensor[[32, 0]]
    others = [tensor.clone(), tensor.t(), tensor.expand(2, 70, 64), flipped, exchanged, -tensor]
    hashes = [folded(device_hash(other).item()) for other in (tensor, *others)]
    outcomes.append([digest == hashes[0] for digest in hashes[1:]])

def block():
    global behind_kernel
    kernel(500)
    behind_kernel = torch.accelerator.current_stream().record_event()

def leave():
    print(json.dumps({"hashes": outcomes, "host_waited": behind_kernel.query()}), flush=True)
    os._exit(0)

train("blocked", device, 2, begin=block, end=leave)
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("device")
    job = run_script(folder, PRELUDE + JOB, env={"RANKSCOPE_DISABLE": "watcher"})
    assert job.status == 0, job.stderr
    return job


def load(job, name):
    run = rankscope.load(job.script.parent / name)
    assert not [gap.text for gap in run.gaps if "source" in gap.text]
    return run


def test_the_host_trains_on_while_its_device_is_busy(job):
    assert json.loads(job.stdout)["host_waited"] is False
    rank = load(job, "blocked").ranks[0]
    assert rank.process.step == 2
    assert step_values(rank) == {}  # they are still on their way


def test_a_device_gives_the_values_that_the_host_gives(job):
    on_host, on_device = (step_values(load(job, name).ranks[0]) for name in ("host", "first"))
    assert on_host.keys() == on_device.keys() >= {"loss", "gradient norm", "update norm"}
    for label, series in on_device.items():
        assert series.steps.tolist() == [0, 1, 2, 3]
        assert np.allclose(series.values, on_host[label].values, rtol=1e-5), label


def test_two_runs_on_a_device_are_compared_by_operator(job):
    assert compare_values(load(job, "first"), load(job, "again")).findings == []
    (finding,) = compare_values(load(job, "first"), load(job, "swapped")).findings
    assert (finding.step, finding.cause) == (2, "code") and "calls flip" in finding.summary


def test_a_hash_on_a_device_sees_one_bit_and_order_but_no_view(job):
    assert json.loads(job.stdout)["hashes"] == [[True, True, True, False, False, False]] * 3
