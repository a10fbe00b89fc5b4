"""DataLoader workers are seen from their rank, however they were started."""

import pytest
from support.effort import scaled
from support.jobs import run_script

import rankscope
from rankscope.core.model.frames import user_frame
from rankscope.core.model.workers import worker_stacks

METHODS = scaled(["fork", "spawn"], ["fork", "spawn", "forkserver"])

JOB = """
import pathlib, time
import numpy as np, torch, rankscope
from torch.utils.data import DataLoader, Dataset

class Frames(Dataset):
    def __init__(self, kind, size=90):
        self.kind, self.size, self.seen = kind, size, []

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if self.kind == "arrays":
            self.seen.append(np.ones(1 << 16))  # an array
        if self.kind == "tensors":
            self.seen.append(torch.ones(1 << 17))  # a tensor
        if self.kind == "buffer":
            self.seen = self.seen if index else np.empty((self.size, 1 << 16))
            self.seen[index] = 1
        if index == 0 and pathlib.Path("hold").exists():
            decode_slowly()
        return torch.ones(4)

def decode_slowly():
    while pathlib.Path("hold").exists(): time.sleep(0.01)  # slow

def wait_for_a_sample(name):
    from rankscope.core.model.workers import worker_stacks
    while True:
        run = rankscope.load(f"dumps/{name}")
        stacks = worker_stacks(run, run.ranks[0])
        if any(frame.function == "decode_slowly" for stack in stacks for frame in stack):
            return pathlib.Path("hold").unlink()
        time.sleep(0.05)

def train(name, data, epochs=1, sanitize=(), slow=False, **options):
    loader = DataLoader(data, num_workers=options.pop("workers", 1), **options)
    with rankscope.profile(f"dumps/{name}", detail="off", sanitize=sanitize) as recording:
        for _ in range(epochs):
            if slow:
                pathlib.Path("hold").touch()
            batches = iter(loader)  # the loop
            if slow:
                wait_for_a_sample(name)
            for batch in batches:
                recording.step()

if __name__ == "__main__":
    for method in METHODS:
        train(method, Frames("arrays"), sanitize=["leaks"], slow=True,
              multiprocessing_context=method)
    train("default", Frames("arrays", 120), workers=2, prefetch_factor=6)
    train("tensors", Frames("tensors"), sanitize=["leaks"])
    train("persistent", Frames("arrays", 30), epochs=3, persistent_workers=True)
    train("restarted", Frames("arrays", 45), epochs=3)
    train("buffer", Frames("buffer"))

    pathlib.Path("hold").touch()
    batches = iter(DataLoader(Frames("", 2), num_workers=1))
    while pathlib.Path(f"/proc/{batches._workers[0].pid}/comm").read_text() != "pt_data_worker\\n":
        time.sleep(0.01)
    with rankscope.profile("dumps/earlier"):
        wait_for_a_sample("earlier")
        list(batches)
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    source = JOB.replace("METHODS", repr(METHODS))
    job = run_script(
        tmp_path_factory.mktemp("workers"), source, env={"RANKSCOPE_DISABLE": "watcher"}
    )
    assert (job.status, job.stderr) == (0, "")
    return job


def findings(job, name):
    return job._replace(dumps=job.dumps / name).findings()


@pytest.mark.parametrize("name", [*METHODS, "earlier"])
def test_a_slow_line_is_sampled_and_the_worker_is_no_rank(job, name):
    run = rankscope.load(job.dumps / name)
    assert (list(run.ranks), len(list((job.dumps / name).glob("*.rsdump")))) == ([0], 1)
    stacks = worker_stacks(run, run.ranks[0])
    assert job.line("# slow") in {user_frame(stack).line for stack in stacks}
    assert {stack[-1].function for stack in stacks} == {"_worker_loop"}


@pytest.mark.parametrize("name", ["default", "persistent"])
def test_a_leak_in_workers_is_found_with_its_loader(job, name):
    (leak,) = findings(job, name)
    assert (leak.kind, leak.culprits) == ("leak", (0,))
    assert "KiB of memory in DataLoader workers a step" in leak.summary
    assert leak.locations[0].line == job.line("# the loop")
    assert "--sanitize leaks" in leak.advice


@pytest.mark.parametrize("name", [*METHODS, "tensors"])
def test_the_sanitizer_names_the_line_and_the_variable(job, name):
    (leak,) = findings(job, name)
    marker = "# a tensor" if name == "tensors" else "# an array"
    assert (leak.locations[0].line, leak.locations[0].function) == (job.line(marker), "__getitem__")
    assert "`dataset.seen[*]` (in each worker) holds" in "\n".join(leak.evidence)


@pytest.mark.parametrize("name", ["restarted", "buffer"])
def test_what_each_epoch_frees_and_a_fixed_buffer_are_no_leak(job, name):
    assert findings(job, name) == []
