"""Kernel tracing, NCCL's plugin and the sanitizers. The jobs are in jobs/."""

import functools
from collections import Counter

import numpy as np
from hardware.recording import JOBS, Check

from rankscope.core.model.collectives import State
from rankscope.core.model.frames import user_frame
from rankscope.core.model.kernel_windows import KERNEL_WINDOWS, WindowEnd
from rankscope.core.model.tables import DeviceKind, TimeFlag

tracing = functools.partial(Check, script=JOBS / "tracing.py")
sanitizing = functools.partial(Check, script=JOBS / "sanitizers.py")


def kernels_of(run):
    events = run.ranks[0].device_events
    return events[events["kind"] == DeviceKind.KERNEL]


def names_of(run):
    return Counter(run.strings[name] for name in kernels_of(run)["name"])


def beside_torch_profiler(outcome):
    theirs, alone, shared = outcome.facts["kernels"], outcome.load("alone"), outcome.load("shared")
    assert names_of(alone) == theirs != {}, (names_of(alone) - Counter(theirs), alone.gaps)
    assert names_of(outcome.load("forked")) == theirs
    assert names_of(shared) == {name: 2 * count for name, count in theirs.items()}, shared.gaps
    assert not kernels_of(alone)["flags"].any() and not kernels_of(shared)["flags"].any()

    launches = alone.ranks[0].operators[kernels_of(alone)["launch"]]
    frames = {user_frame(alone.stacks[stack]) for stack in launches["stack"]}
    assert all(frame and frame.file_name in ("gpu.py", "tracing.py") for frame in frames), frames
    assert "Sequential.0" in {alone.strings[module] for module in launches["module"]}
    # torch.profiler changes the unit of CUPTI's clock.
    before, after = np.split(kernels_of(shared)["end"] - kernels_of(shared)["start"], 2)
    assert 0.67 < after.sum() / before.sum() < 1.5, (before.sum(), after.sum())


def windows(outcome):
    """The host is steps ahead, so each window closes with its kernels still to run."""
    kernels, steps = kernels_of(outcome.run), outcome.run.ranks[0].steps
    counts = Counter(kernels["step"][kernels["step"] > 0].tolist())
    assert sorted(counts) == steps["step"][steps["detailed"] != 0][1:].tolist(), counts
    assert len(set(counts.values())) == 1, counts
    assert not kernels["flags"].any(), outcome.run.gaps
    assert (kernels["end"] - kernels["start"])[kernels["step"] > 0].max() < 0.05e9


def command(outcome):
    assert outcome.facts["status"] == 0, outcome.facts
    return outcome.facts["output"]


def endless_graph(outcome):
    kernels, rank = kernels_of(outcome.run), outcome.run.ranks[0]
    assert WindowEnd.OVER_BUDGET in rank.table(KERNEL_WINDOWS)["cause"]
    assert len(kernels) > 10_000 and kernels["graph"].mean() > 0.9
    assert not (kernels["flags"] & TimeFlag.UNTIMED).any(), outcome.run.gaps
    assert outcome.facts["lost_bytes"] < 64 << 20


def spinning(outcome):
    assert outcome.facts["seen_while_spinning"]


def asserting(outcome):
    crash = outcome.expect("crash", [0], says="illegal|assert")
    (line,) = outcome.lines("# <- asserting")
    listed = [text for text in crash.evidence if text.startswith("  ")]
    assert any(f"tracing.py:{line} " in text for text in listed), crash.evidence


def plugin(outcome):
    assert outcome.facts["hung"] == [State.DONE, State.STARTED, State.QUEUED], outcome.facts
    assert outcome.facts["after"] == [State.DONE] * 3, outcome.facts
    assert any("plugin stopped" in gap.text for gap in outcome.run.gaps)


def finds(kind, culprit, name, **details):
    def judge(outcome):
        outcome.expect(kind, [culprit], marker=f"# <- {name}", **details)

    return judge


def finds_nothing(outcome):
    outcome.expect("healthy")


def hashes(outcome):
    same = outcome.stage.rankscope("diff", "--values", "first", "again")
    other = outcome.stage.rankscope("diff", "--values", "first", "changed")
    assert (same.returncode, other.returncode) == (0, 1), same.stdout + other.stdout + other.stderr
    assert "step 3" in other.stdout, other.stdout


def with_sanitizer(name, sanitizer, judge, **settings):
    return sanitizing(name, judge=judge, options=("--sanitize", sanitizer), **settings)


ALWAYS = ("--detail", "always")
CHECKS = [
    tracing("beside_torch_profiler", judge=beside_torch_profiler, options=None),
    tracing("windows", judge=windows, options=("--detail", "sampled")),
    with_sanitizer("all_on_ddp", "all", finds_nothing),
    with_sanitizer("all_on_compiled", "all", finds_nothing),
    with_sanitizer("nan", "nan", finds("nan", 0, "nan", step=3)),
    with_sanitizer("nan_in_fp8", "nan", finds("nan", 0, "nan_in_fp8")),
    with_sanitizer("drift", "drift", finds("drift", 1, "drift", step=4), ranks=2),
    with_sanitizer("ordered_streams", "race", finds_nothing),
    with_sanitizer("no_wait", "race", finds("race", 0, "no_wait"), needs_gpu=True),
    with_sanitizer("early_reuse", "race", finds("race", 0, "early_reuse"), needs_gpu=True),
    with_sanitizer("kept_tensors", "leaks", finds("leak", 0, "kept_tensors")),
    with_sanitizer("descriptors", "resources", finds("resource_leak", 0, "descriptors")),
    with_sanitizer("stale_gradients", "training", finds("training_bug", 0, "stale_gradients")),
    sanitizing("hashes", judge=hashes, options=None),
    tracing("asserting", judge=asserting, options=ALWAYS, must_succeed=False),
    tracing("command", judge=command),
    tracing("endless_graph", judge=endless_graph, options=ALWAYS),
    tracing("spinning", judge=spinning, options=None),
    tracing("plugin", judge=plugin, ranks=2, options=("--disable", "device,nccl"), needs_gpu=True,
            variables={"RANKSCOPE_NCCL_PLUGIN": "1"}),
]  # fmt: skip
