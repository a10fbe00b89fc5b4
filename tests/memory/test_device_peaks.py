"""Real tensors and graphs on the emulated device, with a stand-in for its allocator's counters."""

import pytest
from support.accelerator import PRELUDE
from support.jobs import run_script

import rankscope
from rankscope_profiler.summary.memory import memory_with_peaks

MIB = 1 << 20

JOB = """
import rankscope
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

class Counters:
    def __init__(self):
        self.blocks, self.peak, self.turnover, self.resets = [], 0, 0, 0

    def add(self, tensor):
        storage = tensor.untyped_storage()
        self.blocks.append((StorageWeakRef(storage), storage.nbytes()))
        self.turnover += storage.nbytes()
        self.peak = max(self.peak, self.current())
        return tensor

    def current(self):
        self.blocks = [block for block in self.blocks if not block[0].expired()]
        return sum(size for _, size in self.blocks)

    def statistics(self, index):
        return {"allocated_bytes.all.current": self.current(),
                "allocated_bytes.all.peak": self.peak,
                "allocated_bytes.all.allocated": self.turnover,
                "allocation.all.current": len(self.blocks)}

    def reset(self):
        self.peak, self.resets = self.current(), self.resets + 1

torch.emulated.memory_stats = lambda index: counters.statistics(index)
torch.emulated.reset_peak_memory_stats = lambda: counters.reset()

def new(*shape):
    return counters.add(torch.ones(*shape).to(device))

def count_gradient(weight):
    counters.add(weight.grad)

def count_temporary(gradient):
    new(*gradient.shape)

class Momentum(torch.optim.Optimizer):
    def step(self):
        for weight in self.param_groups[0]["params"]:
            if not self.state[weight]:
                self.state[weight]["momentum"] = new(*weight.shape)
        new(self.defaults["scratch"])

def train(name, rows, steps=6, scratch=1, width=512):
    global counters
    counters = Counters()
    with rankscope.profile(f"dumps/{name}"):
        weights = [nn.Parameter(new(width, width)) for _ in range(2)]
        for weight in weights:
            weight.register_post_accumulate_grad_hook(count_gradient)
        optimizer = Momentum(weights, {"scratch": scratch})
        for step in range(steps):
            batch = hidden = new(rows(step), width)
            for weight in weights:
                hidden = counters.add(torch.tanh(hidden @ weight))  # activations
            hidden.register_hook(count_temporary)
            hidden.sum().backward()
            del hidden
            optimizer.step()
            optimizer.zero_grad()
            yield step
    print(name, counters.peak, counters.resets)

list(train("backward", lambda step: 2048 if step == 3 else 64))
list(train("optimizer", lambda step: 64, scratch=1 << 21))
for step in train("resets", lambda step: 64):
    if step == 4:
        new(1 << 22)
    torch.emulated.reset_peak_memory_stats()
list(train("curriculum", lambda step: 256 * (1 + step // 4), steps=50, width=64))
kept = [new(1 << 14) for _ in train("leak", lambda step: 8, steps=50, width=64)]
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    source = PRELUDE + JOB
    job = run_script(
        tmp_path_factory.mktemp("device"), source, env={"RANKSCOPE_DISABLE": "watcher"}
    )
    assert job.status == 0, job.stderr
    return job


def memory_of(job, name):
    run = rankscope.load(job.dumps / name)
    return memory_with_peaks(run, run.ranks[0])


def mebibytes(peak):
    return {role: round(size / MIB) for role, size in peak.bytes_by_role.items() if size >= MIB}


def test_a_peak_has_its_step_phase_roles_and_lines(job):
    memory = memory_of(job, "backward")
    peak = memory.peaks[0]
    assert f"backward {memory.peak_allocated_bytes} 0\n" in job.stdout  # and nothing was reset
    assert (memory.on_host, peak.device, peak.step, peak.phase) == (False, 0, 3, "backward")
    sizes = mebibytes(peak)
    assert (sizes["weights"], sizes["optimizer_state"], "gradients" in sizes) == (2, 2, False)
    assert peak.lines[0].name.startswith(f"job.py:{job.line('# activations')} ")
    assert (peak.lines[0].role, peak.lines[0].bytes) == ("activations", 12 * MIB)


def test_a_peak_in_the_optimizer_has_the_gradients(job):
    peak = memory_of(job, "optimizer").peaks[0]
    assert (peak.step, peak.phase) == (0, "optimizer")
    assert mebibytes(peak) == {"weights": 2, "gradients": 2, "optimizer_state": 2, "activations": 8}


def test_the_jobs_own_resets_lose_no_peak(job):
    memory = memory_of(job, "resets")
    assert round(memory.peak_allocated_bytes / MIB) == 20
    assert f"resets {4 * MIB + 64 * 512 * 4} 6\n" in job.stdout


def test_a_curriculum_is_no_leak_and_kept_tensors_are(job):
    assert job._replace(dumps=job.dumps / "curriculum").findings() == []
    (leak,) = job._replace(dumps=job.dumps / "leak").findings()
    assert "64.0 KiB of GPU tensors a step" in leak.summary
