"""When kernels are traced and when not, in a real torch that is told it has CUDA."""

import json

import pytest
from support.command_line import rankscope_cli
from support.gpu_standins import standin_environment, standin_job, wait_until
from support.jobs import record_script, run_script
from support.live_jobs import ask, live_job

import rankscope
from rankscope.core.model.frames import user_frame
from rankscope.core.model.tables import DeviceKind

LAUNCHING = """
library = torch.library.Library("demo", "DEF")
library.define("launch(str command) -> ()")

@torch.library.impl(library, "launch", "CompositeExplicitAutograd")
def launch(command):
    cupti(command)

class Layer(torch.nn.Module):
    def forward(self, command):
        torch.ops.demo.launch(command)  # layer
"""

JOB = """
from rankscope import gpu_self_test, sessions
from rankscope.core.capture import torch_support
from rankscope_profiler.capture import cupti as cupti_source

facts = {}
cupti_source._DRAIN_NS = 0

def problem(folder):
    with rankscope.profile(folder):
        facts[folder] = str(sessions.current.problems["cupti"])

problem("cpu_build")
torch.version.hip = "7.0"
problem("rocm")
torch.version.hip, torch.version.cuda = None, "13.0"
torch_support._DRIVER_DEVICES = ()
problem("no_gpu")

cupti = pretend_cupti(is_initialized=False)
real_run, subprocess.run = subprocess.run, None  # no self-test may hold the job up
with rankscope.profile("traced", detail="always"):
    facts["kinds_before_cuda"] = cupti("enabled_kinds")
    for queued, _ in torch.cuda._queued_calls[-1:]:
        queued()
    Layer()("launch before")
    with torch.profiler.profile():
        facts["kinds_under_torch_profiler"] = cupti("enabled_kinds")
        cupti("take_over"), cupti("subscriber 1")
    Layer()("launch after")
facts["kinds_at_the_end"] = cupti("enabled_kinds")
subprocess.run = real_run
torch.cuda.is_initialized = lambda: True

def kinds_after(folder, event):
    with rankscope.profile(folder, detail="always"):
        event()
        facts[folder] = cupti("enabled_kinds")

def profile_with_teardown():
    with mock.patch.dict(os.environ, TEARDOWN_CUPTI="1"), torch.profiler.profile():
        pass

def import_new_monitor():
    os.makedirs("newer_torch/_cupti")
    open("newer_torch/_cupti/__init__.py", "w").close()
    torch.profiler.__path__.append(os.path.abspath("newer_torch"))
    importlib.import_module("torch.profiler._cupti")

kinds_after("torn_down", profile_with_teardown)
kinds_after("new_monitor", import_new_monitor)
del sys.modules["torch.profiler._cupti"]
with mock.patch.dict(os.environ, KINETO_USE_DAEMON="1"):
    kinds_after("daemon", lambda: None)
kinds_after("graph_on_cuda_13", lambda: torch.cuda.CUDAGraph().replay())
with mock.patch.object(torch.version, "cuda", "12.4"):
    kinds_after("graph_on_cuda_12_4", lambda: torch.cuda.CUDAGraph().replay())

torch.cuda.synchronize = lambda: [Layer()("launch negate") for _ in range(5)]
with mock.patch.object(torch, "ones", lambda *_, **__: torch.zeros(1)):
    with mock.patch.dict(os.environ, SLURM_PROCID="3", SLURM_STEP_NUM_TASKS="4"):
        facts["self_test"] = gpu_self_test.main()

for folder, detail, steps in (
    ("crashed", "always", 20),
    ("crashed_between_samples", "sampled", 21),
    ("crashed_after_a_sample", "sampled", 19),
):
    with contextlib.suppress(RuntimeError), rankscope.profile(folder, detail=detail) as recording:
        for _ in range(steps):
            Layer()("launch healthy")
            recording.step()
        torch.ops.demo.launch("launch_endless index_select")  # guilty
        for _ in range(30):
            Layer()("launch_endless queued")
        Layer()("launch elsewhere 9")
        raise RuntimeError("CUDA error: device-side assert triggered")

print(json.dumps(facts), flush=True)
with rankscope.profile("killed", detail="always"):
    Layer()("launch healthy")
    cupti("deliver")
    Layer()("launch_endless withheld")
    sessions.current.raised.emit(RuntimeError("CUDA error: device-side assert triggered"))
    os._exit(3)
"""

TRAINING = """
cupti = pretend_cupti()
weight = torch.nn.Parameter(torch.ones(1))
optimizer = torch.optim.SGD([weight])

def step(kernel):
    Layer()(f"launch {kernel}")
    optimizer.step()
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    environment = standin_environment(RANKSCOPE_DISABLE="watcher")
    job = run_script(tmp_path_factory.mktemp("gpu"), standin_job(LAUNCHING, JOB), env=environment)
    assert job.status == 3, job.stderr
    return job


@pytest.fixture(scope="module")
def facts(job):
    return json.loads(job.stdout)


def load(job, folder):
    return rankscope.load(job.script.parent / folder)


def kernel_names(run):
    return [run.strings[name] for name in run.ranks[0].device_events["name"]]


@pytest.mark.parametrize(
    ("folder", "reason"),
    [
        ("cpu_build", "built without CUDA"),
        ("rocm", "built for ROCm"),
        ("no_gpu", "no NVIDIA GPU or driver"),
    ],
)
def test_without_a_gpu_there_is_a_reason_and_no_gap(job, facts, folder, reason):
    assert reason in facts[folder]
    assert load(job, folder).gaps == []


def test_cupti_is_touched_only_after_cuda_has_started(facts):
    assert facts["kinds_before_cuda"] == 0


def test_kernels_have_the_line_and_module_of_their_operator(job):
    run = load(job, "traced")
    rank = run.ranks[0]
    kernels = rank.device_events[rank.device_events["kind"] == DeviceKind.KERNEL]
    launches = rank.operators[kernels["launch"]]
    assert [run.strings[module] for module in launches["module"]] == ["Layer"] * 2
    lines = {user_frame(run.stacks[stack]).line for stack in launches["stack"]}
    assert lines == {job.line("# layer")}


def test_tracing_gives_way_to_torch_profiler_and_resumes(job, facts):
    assert facts["kinds_under_torch_profiler"] == facts["kinds_at_the_end"] == 0
    run = load(job, "traced")
    assert kernel_names(run) == ["before", "after"]
    assert [gap.text for gap in run.gaps] == [
        "GPU kernels were not recorded: torch.profiler was in use"
    ]


@pytest.mark.parametrize(
    ("folder", "reason"),
    [
        ("torn_down", "shuts CUPTI down"),
        ("new_monitor", "CUPTI monitor"),
        ("daemon", "KINETO_USE_DAEMON"),
        ("graph_on_cuda_12_4", "before CUDA 12.6"),
    ],
)
def test_tracing_stays_off_where_it_would_do_harm(job, facts, folder, reason):
    assert facts[folder] == 0
    assert reason in " ".join(gap.text for gap in load(job, folder).gaps)


def test_graphs_are_traced_on_a_newer_cuda(facts):
    assert facts["graph_on_cuda_13"] == 7


def test_the_self_test_passes_on_any_rank_of_a_scheduler(facts):
    assert facts["self_test"] is None


def crash_evidence(job, folder):
    findings = rankscope.analyze(load(job, folder))
    (crash,) = [finding for finding in findings if finding.kind == "crash"]
    return crash.evidence


def test_a_cuda_error_lists_the_last_launches_on_its_stream(job):
    evidence = crash_evidence(job, "crashed")
    assert any("may be innocent" in line for line in evidence)
    first = evidence.index("The last launches of rank 0 on stream 7, oldest first:") + 1
    listed = [line.split()[0] for line in evidence[first:] if line.startswith("  ")]
    assert listed == ["healthy", "index_select", "queued", "queued"]
    guilty = next(line for line in evidence if "index_select" in line and "job.py:" in line)
    assert f"job.py:{job.line('# guilty')}" in guilty and "not seen to finish" in guilty


@pytest.mark.parametrize(
    ("folder", "words"),
    [
        ("crashed_between_samples", "--detail always"),
        ("crashed_after_a_sample", "--detail always"),
        ("killed", "before CUPTI had delivered them"),
    ],
)
def test_earlier_launches_are_not_offered_as_the_last(job, folder, words):
    evidence = "\n".join(crash_evidence(job, folder))
    assert words in evidence and "healthy" not in evidence


def test_plain_run_never_touches_cupti_but_a_profile_within_it_does(tmp_path):
    script = """
    step("before")
    print(cupti("version_calls"))
    with rankscope.profile():
        step("inside")
    step("after")
    """
    source = standin_job(LAUNCHING, TRAINING, script)
    job = record_script(tmp_path, source, env=standin_environment())
    assert (job.stdout, kernel_names(job.load())) == ("0\n", ["inside"]), job.stderr


def test_an_explicit_detail_asks_for_kernels(tmp_path):
    source = standin_job(LAUNCHING, TRAINING, 'step("first")')
    job = record_script(tmp_path, source, "--detail", "sampled", env=standin_environment())
    assert kernel_names(job.load()) == ["first"], job.stderr


@pytest.mark.parametrize("mirror", ["0", "1"], ids=["local", "network filesystem"])
def test_a_command_traces_the_next_steps_of_a_running_job(tmp_path, mirror):
    script = """
    step("first")
    print("ready", flush=True)
    while not select.select([sys.stdin], [], [], 0.02)[0]:
        step("work")
    """
    source = standin_job(LAUNCHING, TRAINING, script)
    environment = standin_environment(RANKSCOPE_MIRROR=mirror, RANKSCOPE_DUMP_MIB="8")
    dumps = tmp_path / "dumps"
    with live_job(tmp_path, source, run=[], env=environment) as job:
        assert job.stdout.readline() == "ready\n"
        wait_for_a_step(dumps)
        assert "not running: rank 5" in rankscope_cli("kernels", dumps, "--ranks", "5").stderr
        reply = rankscope_cli("kernels", dumps, "--steps", "2", "--wait", "600")
        ask(job)
        job.wait()
    assert reply.status == 0, reply
    first, last = map(int, reply.stdout.split()[-1].split("-"))
    run = rankscope.load(dumps)
    rank = run.ranks[0]
    steps = set(rank.device_events["step"].tolist())
    assert last == first + 1 and {first, last} <= steps <= set(range(first - 1, last + 2))
    assert all(run.stacks[stack] for stack in rank.operators["stack"][rank.device_events["launch"]])
    assert "no job is recording" in rankscope_cli("kernels", dumps).stderr


def wait_for_a_step(dumps):
    wait_until(lambda: any(dumps.glob("*.rsdump")) and rankscope.load(dumps).ranks[0].process.step)
