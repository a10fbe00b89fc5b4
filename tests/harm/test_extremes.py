"""One process trains through scenes that strain the recorder, each into a folder of its own."""

import json

import numpy as np
import pytest
from support.jobs import run_script

import rankscope
from rankscope.core.model.collectives import State
from rankscope.core.model.frames import user_frame

JOB = """
import contextlib, ctypes, functools, gc, json, os, signal, sys, threading, time
import torch, torch.distributed as dist
import rankscope

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
gc.freeze()
results = {}

def train(steps=3):
    weight = torch.ones(4, requires_grad=True)
    for _ in range(steps):
        loss = (weight * torch.arange(4.0)).sin().sum()
        (gradient,) = torch.autograd.grad(loss, weight)
        dist.all_reduce(gradient)
        weight.data -= gradient / 10
    return loss.item().hex()

results["loss"] = {"plain": train()}

os.environ["RANKSCOPE_DUMP_MIB"] = "2"
with rankscope.profile("full_tables"):
    train(1)
    for number in range(9000):
        code = compile("span.__enter__()", f"/srv/{'generated' * 3}{number}.py", "exec")
        span = rankscope.span(f"batch {number} " * 3)
        exec(code.replace(co_firstlineno=number + 1))
        span.__exit__()
    results["loss"]["full_tables"] = train()
del os.environ["RANKSCOPE_DUMP_MIB"]

def deep(depth, work):
    return deep(depth - 1, work) if depth else work()

def stay_and_train():
    time.sleep(1)
    return train()

sys.setrecursionlimit(2100)
with contextlib.suppress(KeyError), rankscope.profile("deep"):
    results["loss"]["deep"] = deep(2000, stay_and_train)
    deep(2000, lambda: {}["label"])

def deepest_that_works():
    def work():
        gc.collect(0)
        dist.all_reduce(torch.ones(1))
    for depth in range(2100, 0, -1):
        with contextlib.suppress(RecursionError):
            deep(depth, work)
            return depth

results["depth"] = [deepest_that_works()]
with rankscope.profile("recursion_limit"):
    results["depth"].append(deepest_that_works())

with rankscope.profile("threads"):
    losses, crowd = [], threading.Barrier(100)
    def short_lived():
        crowd.wait()
        with rankscope.span("short"):
            losses.append(torch.ones(64).sum().item())
    for _ in range(5):
        threads = [threading.Thread(target=short_lived) for _ in range(100)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
    results["loss"]["threads"] = losses == [64] * 500 and train()

wall_clock_step = ctypes.c_long.in_dll(ctypes.CDLL(None), "wall_clock_step_s")
with rankscope.profile("clock") as recording:
    results["clock"] = []
    for wall_clock_step.value in (0, -86400, 86400, 0):
        began = time.monotonic_ns()
        with rankscope.span("sleep"):
            time.sleep(0.2)
        results["clock"].append([time.time(), began, time.monotonic_ns()])
        results["loss"]["clock"] = train()
        recording.step()

class Preempted(Exception):
    pass

def preempt(error, signum, frame):
    del signum, frame
    raise error

class OneShot:
    def __call__(self, *arguments):
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        raise TimeoutError

def signal_inside(function):
    def trace(frame, *_):
        if frame.f_code.co_name == function:
            sys.settrace(None)
            signal.raise_signal(signal.SIGUSR1)
    sys.settrace(trace)

results["interrupted"] = []
with rankscope.profile("interrupted") as recording:
    for handler in (functools.partial(preempt, Preempted), OneShot(), signal.default_int_handler):
        for hook, work in (("_observe", train), ("count_step", recording.step)):
            signal.signal(signal.SIGUSR1, handler)
            signal_inside(hook)
            try:
                work()
            except BaseException as error:
                results["interrupted"].append(type(error).__name__)
    results["loss"]["interrupted"] = train()

for disabled in ("", "scopes", ""):  # as when another thread calls just as a recording starts
    os.environ["RANKSCOPE_DISABLE"] = f"watcher,{disabled}"
    with rankscope.profile("unobserved"):
        dist.all_reduce(torch.ones(1))
print(json.dumps(results))
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory, faults):
    env = {**faults, "RANKSCOPE_DISABLE": "watcher"}
    job = run_script(tmp_path_factory.mktemp("extremes"), JOB, env=env)
    assert (job.status, job.stderr) == (0, "")
    return job


def scene(job, name):
    run = rankscope.load(job.script.parent / name)
    return run, run.ranks[0]


def losses(run):
    return [gap.text for gap in run.gaps if "was stopped" not in gap.text]  # by a busy machine


def test_every_scene_computes_the_same_loss(job):
    loss = json.loads(job.stdout)["loss"]
    assert len(loss) == 6 and set(loss.values()) == {loss["plain"]}


def test_full_tables_lose_names_and_stacks_and_say_so(job):
    run, rank = scene(job, "full_tables")
    assert {text.partition(" filled up")[0] for text in losses(run)} >= {
        "the table of names",
        "the table of stacks",
    }
    first, *later = (run.stacks[stack] for stack in rank.collectives["stack"])
    assert user_frame(first).function == "train" and later == [()] * 3


def test_a_deep_stack_keeps_its_inner_end_and_says_that_it_was_cut(job):
    run, rank = scene(job, "deep")
    (raised,) = (note for note in rank.notes if note.kind == "exception")
    sampled = {run.stacks[stack] for stack in rank.samples["stack"]}
    for function, stacks in (
        ("train", [run.stacks[rank.collectives["stack"][0]]]),
        ("stay_and_train", sampled),
        ("<lambda>", [run.stacks[raised.data["stack"]]]),
    ):
        found = [one for one in stacks if one and user_frame(one).function == function]
        assert {stack[-1].function for stack in found} == {"(outer frames left out)"}


def test_hooks_do_not_bring_the_recursion_limit_nearer(job):
    plain, recorded = json.loads(job.stdout)["depth"]
    run, rank = scene(job, "recursion_limit")
    assert recorded == plain and len(rank.collectives) >= 1 and not losses(run)


def test_500_short_lived_threads_lose_nothing(job):
    run, rank = scene(job, "threads")
    spans = rank.spans[[run.strings[name] == "short" for name in rank.spans["name"]]]
    assert len(spans) == 500 and (spans["end"] >= spans["start"]).all() and not losses(run)


def test_a_step_of_the_wall_clock_moves_no_time_in_the_dump(job):
    wall, began, ended = np.array(json.loads(job.stdout)["clock"]).T
    assert np.round((wall - wall[0]) / 86400).tolist() == [0, -1, 1, 0]
    run, rank = scene(job, "clock")
    spans = rank.spans[[run.strings[name] == "sleep" for name in rank.spans["name"]]]
    assert (spans["end"] - spans["start"] <= ended - began + 1e6).all()
    assert (spans["end"] - spans["start"] >= 0.199e9).all()
    assert 0 < spans["end"][-1] - spans["start"][0] <= ended[-1] - began[0] + 1e6


def test_what_a_signal_handler_raises_inside_a_hook_reaches_the_job(job):
    assert json.loads(job.stdout)["interrupted"] == [
        name for name in ("Preempted", "TimeoutError", "KeyboardInterrupt") for _ in range(2)
    ]
    run, rank = scene(job, "interrupted")
    assert len(rank.collectives) == 3 and not losses(run)


def test_a_collective_whose_start_was_not_observed_does_not_wait_for_ever(job):
    states = scene(job, "unobserved")[1].collectives["state"]
    assert states.tolist() == [State.DONE, State.RETIRED, State.DONE]
