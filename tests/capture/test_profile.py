"""`rankscope.profile` in one process, through scenes that each write to a folder of their own."""

import json
import stat
import subprocess
import sys

import pytest
from support.jobs import run_script

import rankscope
from rankscope.core.model.collectives import Op, State
from rankscope.core.model.frames import user_frame
from rankscope.core.model.process import Fate

JOB = """
import contextlib, json, os, sys, threading, time
import torch, torch.distributed as dist, torch._dynamo
from torch._dynamo.utils import counters
from torch.distributed.optim import ZeroRedundancyOptimizer
import rankscope

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
results = {}

def compiled_training(context):
    torch._dynamo.reset()
    counters.clear()
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.Adam(model.parameters())

    @torch.compile(backend="aot_eager")
    def forward(x):
        with rankscope.span("inside"):
            y = model(x).sin()
        total = y.detach().clone()
        dist.all_reduce(total, async_op=True).wait()
        return (y * total).sum()

    update = torch.compile(lambda: optimizer.step(), backend="eager")
    losses = []
    with context:
        for _ in range(5):
            loss = forward(torch.randn(2, 4))
            loss.backward()
            update()
            losses.append(loss.item().hex())
    breaks = sum(counters["graph_break"].values())
    return losses, breaks, dict(counters["stats"]), counters["frames"]["total"]

results["plain"] = compiled_training(contextlib.nullcontext())
results["recorded"] = compiled_training(rankscope.profile("compiled"))

class Traceable(torch.optim.Optimizer):
    def step(self):
        self.param_groups[0]["params"][0].add_(1)

with rankscope.profile("whole_graph"):
    traceable = Traceable([torch.zeros(1)], {})
    torch.compile(lambda: traceable.step(), backend="eager", fullgraph=True)()

def optimizer(kind=torch.optim.SGD, **extra):
    return kind([torch.nn.Parameter(torch.ones(1))], lr=0.1, **extra)

with rankscope.profile("optimizers"):
    first = optimizer(ZeroRedundancyOptimizer, optimizer_class=torch.optim.SGD)
    second = optimizer()
    for _ in range(4):
        first.step()
        second.step()

with rankscope.profile("resumed") as recording:
    own = optimizer()
    recording.step(1000)
    for _ in range(3):
        own.step()
        own.step()
        recording.step()

def state():
    hooks = sys.excepthook, sys.exit, dist.init_process_group, len(sys.meta_path)
    kernel = torch._C._dispatch_has_kernel_for_dispatch_key("c10d::allreduce_", "BackendSelect")
    return hooks, kernel, len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))

for again in range(30):
    with rankscope.profile("again"):
        dist.all_reduce(torch.ones(1))
    dist.all_reduce(torch.ones(1))
    before = state() if again == 0 else before
results["restored"] = state() == before and not before[1]

with rankscope.profile("forked"):
    with rankscope.span("parent"):
        if os.fork() == 0:
            for _ in range(100):
                with rankscope.span("child"), torch.profiler.record_function("child"):
                    pass
            os._exit(3)
        os.wait()
    threads = [threading.Thread(target=rankscope.span("thread")(lambda: None)) for _ in range(50)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()

with rankscope.profile("names"):
    source = "def \\u00e9t\\u00e9():\\n" + "\\n" * 300 + "    dist.barrier()\\n\\u00e9t\\u00e9()"
    for number in range(50):  # each is freed, so that the next can take its address
        exec(compile(source, f"/srv/\\u6a21\\u578b{number}.py", "exec"), {"dist": dist})
    def deep(depth):
        return deep(depth - 1) if depth else dist.barrier()
    deep(600)

os.environ["RANKSCOPE_DUMP_MIB"] = "4"
with rankscope.profile("wrapped"):
    for size in range(1, 5001):
        dist.all_reduce(torch.ones(size % 3000 + 1))
del os.environ["RANKSCOPE_DUMP_MIB"]

from rankscope_flight_recorder.capture.c10d import calls
with rankscope.profile("broken"):
    calls.CallWriter.id_of, kept = None, calls.CallWriter.id_of
    total = torch.ones(1)
    dist.all_reduce(total)
    calls.CallWriter.id_of = kept

for _ in range(2):
    with rankscope.profile("/proc/nowhere") as recording, rankscope.span("idle"):
        recording.step()

backend = torch.library.Library("c10d", "IMPL")  # stands in for NCCL's synchronous calls
backend.impl("allreduce_", lambda tensors, *_: (tensors, dist.Work.boxed(None)), "CPU")
with rankscope.profile("null_work"):
    results["null_work"] = dist.all_reduce(torch.ones(1), async_op=True)

with contextlib.suppress(KeyError), rankscope.profile("caught"):
    {}["label"]
print(json.dumps(results))
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    job = run_script(tmp_path_factory.mktemp("profile"), JOB, env={"RANKSCOPE_DISABLE": "watcher"})
    assert job.status == 0, job.stderr
    return job


def scene(job, name):
    run = rankscope.load(job.script.parent / name)
    return run, run.ranks[0]


def test_compiled_code_keeps_its_graphs_and_its_losses(job):
    results = json.loads(job.stdout)
    (*recorded, frames), (*plain, plain_frames) = results["recorded"], results["plain"]
    assert recorded == plain
    assert frames <= plain_frames  # torch 2.4 tries one frame fewer the second time
    _, rank = scene(job, "compiled")
    assert rank.collectives["step"].tolist() == rank.steps["step"].tolist() == [0, 1, 2, 3, 4]


def test_an_optimizer_that_compiles_whole_still_does_and_leaves_a_gap(job):
    run, _ = scene(job, "whole_graph")
    assert [gap.text for gap in run.gaps] == ["steps inside one compiled graph are not counted"]


def test_steps_are_the_outermost_of_the_first_optimizer(job):
    assert scene(job, "optimizers")[1].process.step == 4


def test_a_job_that_counts_its_own_steps_overrides_the_optimizer(job):
    assert scene(job, "resumed")[1].steps["step"].tolist() == [999, 1000, 1001, 1002]


def test_entering_again_uses_one_dump_and_leaves_nothing_behind(job):
    (dump,) = (job.script.parent / "again").iterdir()
    assert stat.S_IMODE(dump.stat().st_mode) == 0o600
    assert json.loads(job.stdout)["restored"]
    seqs = scene(job, "again")[1].collectives["seq"]
    assert (seqs - seqs[0]).tolist() == list(range(0, 60, 2))


def test_a_forked_child_writes_nothing_and_threads_lose_nothing(job):
    run, rank = scene(job, "forked")
    names = [run.strings[name] for name in rank.spans["name"]]
    assert (names.count("parent"), names.count("child"), names.count("thread")) == (1, 0, 50)
    assert rank.ending.fate is Fate.DETACHED


def test_stacks_are_right_for_odd_names_reused_code_and_great_depth(job):
    run, rank = scene(job, "names")
    *generated, deep = (run.stacks[stack] for stack in rank.collectives["stack"])
    assert [user_frame(stack)[:3] for stack in generated] == [
        (f"/srv/模型{number}.py", 302, "été") for number in range(50)
    ]
    assert user_frame(deep).function == "deep" and 200 < len(deep) <= 257


def test_a_wrapped_ring_keeps_the_newest_with_their_shapes(job):
    run, rank = scene(job, "wrapped")
    rows = rank.collectives
    assert len(rows) == 2048 and rows["seq"][-1] - rows["seq"][0] == 2047
    assert run.calls[rows["call"][-1]].inputs[0].shape == (2001,)
    assert (rows["op"] == Op.ALL_REDUCE).all() and (rows["state"] == State.DONE).all()


def test_a_null_work_passes_through_and_its_end_stays_unknown(job):
    run, rank = scene(job, "null_work")
    assert json.loads(job.stdout)["null_work"] is None
    assert rank.collectives["state"].tolist() == [State.ISSUED]
    assert rankscope.analyze(run) == []


def test_a_source_that_fails_turns_itself_off_and_says_so(job):
    run, rank = scene(job, "broken")
    assert rank.progress == {}
    assert any(
        "collectives source turned itself off" in one.summary for one in rankscope.analyze(run)
    )


def test_an_unwritable_folder_warns_once_and_training_goes_on(job):
    assert job.stderr.count("cannot record into /proc/nowhere") == 1


def test_an_exception_that_the_job_catches_is_no_crash(job):
    _, rank = scene(job, "caught")
    assert (rank.ending.fate, rank.ending.exit_code) == (Fate.EXITED, 0)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"detail": "lots"}, "off, sampled, always"),
        ({"sanitize": ["nans"]}, "unknown sanitizer 'nans'"),
        ({"hang_after": 0}, "positive"),
    ],
)
def test_bad_arguments_are_refused_with_the_choices(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        rankscope.profile(**arguments)


def test_importing_and_recording_load_no_heavy_package(tmp_path):
    program = """
import sys, rankscope
with rankscope.profile(sys.argv[1]), rankscope.span("x"):
    print(sorted({"torch", "numpy", "rich", "textual", "perfetto"} & sys.modules.keys()))
"""
    done = subprocess.run([sys.executable, "-c", program, tmp_path], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("[]\n", "")


@pytest.mark.parametrize("clock", ["", "monotonic"])
def test_times_are_wall_clock_nanoseconds_on_either_clock(tmp_path, clock):
    source = """
    import time, rankscope
    with rankscope.profile("dumps"):
        before = time.time_ns()
        with rankscope.span("x"):
            print(before, time.time_ns())
    """
    job = run_script(
        tmp_path, source, env={"RANKSCOPE_CLOCK": clock, "RANKSCOPE_DISABLE": "watcher,gc"}
    )
    before, inside = map(int, job.stdout.split())
    (span,) = job.load().ranks[0].spans
    slack = 1_000_000
    assert before - slack < span["start"] < inside + slack and inside - slack < span["end"]
