"""The Python side of the GPU sources, in a real torch that is told it has CUDA and NCCL."""

import json

import pytest
from support.gpu_standins import SOURCES, cupti_library, driver_library, library
from support.jobs import run_script

import rankscope
from rankscope.core.model.collectives import State
from rankscope.core.model.frames import user_frame
from rankscope.core.model.tables import DeviceKind

JOB = """
import ctypes, json, os, sys, time
import torch, torch.distributed as dist, rankscope
from rankscope import gpu_self_test, sessions
from rankscope.core.capture import torch_support
from rankscope_flight_recorder.capture.nccl_counters import NcclCounters
from rankscope_profiler.capture import cupti as cupti_source

facts = {}

def problem(folder, source="cupti"):
    with rankscope.profile(folder):
        found = sessions.current.problems.get(source)
        facts[folder] = found and [str(found), found.expected]

problem("cpu_build")
problem("no_nccl", "nccl")
torch.version.hip = "7.0"
problem("rocm")
torch.version.hip, torch.version.cuda = None, "13.0"
torch_support._DRIVER_DEVICES = ()
problem("no_gpu")

torch_support._DRIVER_DEVICES = ("/dev/null",)
ctypes.CDLL(os.environ["DRIVER"])
standin = ctypes.CDLL(os.environ["CUPTI"]).standin

def initialise_cuda():
    torch.cuda._queued_calls[-1][0]()

with rankscope.profile("failed_self_test"):
    cupti_source.cached_self_test = lambda *_: "its self-test crashed"
    initialise_cuda()
    facts["kinds_after_failure"] = standin(b"enabled_kinds")
cupti_source.cached_self_test = lambda *_: None

library = torch.library.Library("demo", "DEF")
library.define("launch(str command) -> ()")

@torch.library.impl(library, "launch", "CompositeExplicitAutograd")
def launch(command):
    standin(command.encode())

class Layer(torch.nn.Module):
    def forward(self, command):
        torch.ops.demo.launch(command)  # layer

with rankscope.profile("traced", detail="always"):
    facts["kinds_before_cuda"] = standin(b"enabled_kinds")
    initialise_cuda()
    Layer()("launch before")
    with torch.profiler.profile():
        facts["kinds_under_torch_profiler"] = standin(b"enabled_kinds")
        standin(b"take_over"), standin(b"subscriber 1")
    Layer()("launch after")
facts["kinds_at_the_end"] = standin(b"enabled_kinds")

with rankscope.profile("torn_down", detail="always"):
    initialise_cuda()
    os.environ["TEARDOWN_CUPTI"] = "1"
    with torch.profiler.profile():
        pass
    facts["kinds_after_teardown"] = standin(b"enabled_kinds")
    del os.environ["TEARDOWN_CUPTI"]

torch.cuda.is_initialized = lambda: True
torch.cuda.synchronize = lambda: [Layer()("launch negate") for _ in range(5)]
ones, torch.ones = torch.ones, lambda *_, **__: ones(1)
os.environ.update(SLURM_PROCID="3", SLURM_STEP_NUM_TASKS="4")
facts["self_test"] = gpu_self_test.main()
del os.environ["SLURM_PROCID"]
torch.ones, torch.cuda.is_initialized = ones, lambda: False

for folder, detail in (("crashed", "always"), ("crashed_between_samples", "sampled")):
    try:
        with rankscope.profile(folder, detail=detail) as recording:
            initialise_cuda()
            for _ in range(20):
                Layer()("launch healthy")
                recording.step()
            torch.ops.demo.launch("launch_endless index_select")  # guilty
            for _ in range(30):
                Layer()("launch_endless queued")
            Layer()("launch elsewhere 9")
            raise RuntimeError("CUDA error: device-side assert triggered")
    except RuntimeError:
        pass

class ProcessGroupNCCL:
    uid = 0
    def __init__(self, group):
        self._get_sequence_number_for_group = group._get_sequence_number_for_group

def progress(folder):
    return [*rankscope.load(folder).ranks[0].progress.values()][0].completed

def first_reading(folder):
    deadline = time.monotonic() + 60
    while not progress(folder) and time.monotonic() < deadline:
        time.sleep(0.05)
    return progress(folder)

NcclCounters._backend = lambda self, group: ProcessGroupNCCL(group)
dist.is_nccl_available = lambda: True
torch_cuda = ctypes.CDLL(os.environ["TORCH_CUDA"])
torch.version.cuda, torch.version.hip = None, "7.0"
problem("rccl", "nccl")
torch.version.hip = None
os.environ["RANKSCOPE_DISABLE"] = "scopes"  # which would see gloo's work end
with rankscope.profile("counted"):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    for _ in range(3):
        dist.all_reduce(torch.ones(1))
    facts["completed"] = first_reading("counted")
    dist.destroy_process_group()
    facts["completed_after_destroy"] = progress("counted")

with rankscope.profile("failed"):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    ProcessGroupNCCL.uid = 1
    dist.all_reduce(torch.ones(1))
    facts["completed_before_error"] = first_reading("failed")
    NcclCounters._backend = None
    dist.all_reduce(torch.ones(1))
    facts["completed_after_error"] = progress("failed")
    dist.destroy_process_group()

os.environ.update(RANKSCOPE_NCCL_PLUGIN="1", RANKSCOPE_DISABLE="scopes,nccl")
with rankscope.profile("plugin"):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    ends = iter([True, False])
    sessions.current.collective_begins.connect(lambda _: torch_cuda.start_collective(next(ends)))
    dist.all_reduce(torch.ones(1))
    dist.all_reduce(torch.ones(1))
    facts["plugin"] = rankscope.load("plugin").ranks[0].collectives["state"].tolist()
os.environ["NCCL_PROFILER_PLUGIN"] = "/opt/other.so"
problem("other_plugin", "nccl_plugin")
print(json.dumps(facts))
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    torch_cuda = library("plain", "libtorch_cuda.so", [SOURCES / "torch_cuda_standin.cpp"])
    libraries = {"DRIVER": driver_library(), "CUPTI": cupti_library(13), "TORCH_CUDA": torch_cuda}
    env = {name: str(path) for name, path in libraries.items()}
    job = run_script(tmp_path_factory.mktemp("gpu"), JOB, env=env)
    assert job.status == 0, job.stderr
    return job


@pytest.fixture(scope="module")
def facts(job):
    return json.loads(job.stdout)


def load(job, folder):
    return rankscope.load(job.script.parent / folder)


@pytest.mark.parametrize(
    ("folder", "reason"),
    [
        ("cpu_build", "built without CUDA"),
        ("no_nccl", "built without NCCL"),
        ("rocm", "built for ROCm"),
        ("rccl", "on ROCm"),
        ("no_gpu", "no NVIDIA GPU or driver"),
    ],
)
def test_without_a_gpu_there_is_a_reason_and_no_gap(job, facts, folder, reason):
    assert reason in facts[folder][0]
    assert load(job, folder).gaps == []


def test_cupti_is_touched_only_after_cuda_and_the_self_test(job, facts):
    assert facts["kinds_before_cuda"] == facts["kinds_after_failure"] == 0
    gaps = [gap.text for gap in load(job, "failed_self_test").gaps]
    assert gaps == ["the cupti source is off: its self-test crashed"]


def test_kernels_have_the_line_and_module_of_their_operator(job):
    run = load(job, "traced")
    rank = run.ranks[0]
    kernels = rank.device_events[rank.device_events["kind"] == DeviceKind.KERNEL]
    launches = rank.operators[kernels["launch"]]
    assert [run.strings[one] for one in launches["module"]] == ["Layer"] * 2
    assert {user_frame(run.stacks[one]).line for one in launches["stack"]} == {job.line("# layer")}


def test_tracing_gives_way_to_torch_profiler_and_resumes(job, facts):
    assert facts["kinds_under_torch_profiler"] == facts["kinds_at_the_end"] == 0
    run = load(job, "traced")
    assert [run.strings[one] for one in run.ranks[0].device_events["name"]] == ["before", "after"]
    assert [gap.text for gap in run.gaps] == [
        "GPU kernels were not recorded while torch.profiler ran"
    ]


def test_tracing_does_not_resume_on_a_cupti_that_is_being_shut_down(job, facts):
    assert facts["kinds_after_teardown"] == 0
    assert any("shuts CUPTI down" in gap.text for gap in load(job, "torn_down").gaps)


def test_the_self_test_passes_on_any_rank_of_a_scheduler(facts):
    assert facts["self_test"] is None


def crash_evidence(job, folder):
    (crash,) = [one for one in rankscope.analyze(load(job, folder)) if one.kind == "crash"]
    return crash.evidence


def test_a_cuda_error_lists_the_last_launches_on_its_stream(job):
    evidence = crash_evidence(job, "crashed")
    assert any("may be innocent" in line for line in evidence)
    first = evidence.index("The last launches of rank 0 on stream 7, oldest first:") + 1
    listed = [line.split()[0] for line in evidence[first:] if line.startswith("  ")]
    assert listed == ["healthy", "index_select", "queued", "queued"]
    guilty = next(line for line in evidence if "index_select" in line and "job.py:" in line)
    assert f"job.py:{job.line('# guilty')}" in guilty and "not seen to finish" in guilty


def test_launches_of_long_ago_are_not_offered_as_the_last(job):
    evidence = "\n".join(crash_evidence(job, "crashed_between_samples"))
    assert "--detail always" in evidence and "healthy" not in evidence


def test_torchs_own_counters_are_read_until_the_group_is_destroyed(job, facts):
    assert facts["completed"] >= 1
    assert facts["completed_after_destroy"] is None
    assert load(job, "counted").ranks[0].collectives["state"][0] == State.DONE


def test_an_error_of_ours_leaves_no_collective_open(facts):
    assert (facts["completed_before_error"], facts["completed_after_error"]) == (1, None)


def test_nccl_finds_the_plugin_through_its_variable(facts):
    assert facts["plugin"] == [State.DONE, State.STARTED]


def test_another_plugin_is_not_displaced(facts):
    assert facts["other_plugin"] == ["NCCL_PROFILER_PLUGIN names another plugin", False]
