"""The Python side of NCCL's counters and plugin, in a real torch that is told it has NCCL."""

import json

import pytest
from support.gpu_standins import standin_environment, standin_job
from support.jobs import run_script

import rankscope
from rankscope.core.model.collectives import State
from rankscope.core.model.tables import UNKNOWN
from rankscope_flight_recorder.capture.nccl_counters import why_no_counters

JOB = """
from rankscope import sessions
from rankscope_flight_recorder.capture.nccl_counters import NcclCounters

facts = {}

def problem(folder, source="nccl"):
    with rankscope.profile(folder):
        facts[folder] = str(sessions.current.problems[source])

@contextlib.contextmanager
def group_of_one(folder):
    with rankscope.profile(folder):
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        yield
        dist.destroy_process_group()
    CountingBackend.uid += 1

def progress(folder):
    return [*rankscope.load(folder).ranks[0].progress.values()][0].completed

def first_reading(folder):
    deadline = time.monotonic() + 60
    while not progress(folder) and time.monotonic() < deadline:
        time.sleep(0.05)
    return progress(folder)

problem("no_nccl")
torch_cuda = pretend_nccl()
with mock.patch.object(torch.version, "hip", "7.0"):
    problem("rccl")

with group_of_one("counted"):
    for _ in range(3):
        dist.all_reduce(torch.ones(1))
    facts["completed"] = first_reading("counted")
facts["completed_after_destroy"] = progress("counted")

with group_of_one("failed"):
    dist.all_reduce(torch.ones(1))
    facts["completed_before_error"] = first_reading("failed")
    with mock.patch.object(NcclCounters, "_backend", None):
        dist.all_reduce(torch.ones(1))
    facts["completed_after_error"] = progress("failed")

with group_of_one("aborted"):
    dist.all_reduce(torch.ones(1))
    first_reading("aborted")
    with mock.patch.object(dist.ProcessGroup, "_get_sequence_number_for_group", lambda _: 99):
        dist.all_reduce(torch.ones(1))  # the counters never get there
    dist.group.WORLD.abort()

with mock.patch.dict(os.environ, STANDIN_RECORDER_OFF="1"), group_of_one("recorder_off"):
    dist.all_reduce(torch.ones(1))

with mock.patch.dict(os.environ, TORCH_NCCL_ASYNC_ERROR_HANDLING="0"), group_of_one("survives"):
    dist.all_reduce(torch.ones(1))
    facts["completed_if_errors_are_survived"] = progress("survives")

# A backend in C++ tells its numbers to the native kernel, so Python sees only the first call.
dist.distributed_c10d.ProcessGroupNCCL = dist.ProcessGroupGloo
dist.ProcessGroupGloo.uid = CountingBackend.uid
pretend_nccl(lambda group: group._get_backend(torch.device("cpu")))
with group_of_one("native"):
    sessions.current.finish_step()
    dist.all_reduce(torch.ones(1))
    with mock.patch.object(NcclCounters, "_backend", None):
        for _ in range(4):
            dist.all_reduce(torch.ones(1))
    deadline = time.monotonic() + 60
    while progress("native") != 5 and time.monotonic() < deadline:
        time.sleep(0.05)
    facts["completed_natively"] = progress("native")

# No later call may come to Python, so each call must end its own pause.
from rankscope._native import nccl

with group_of_one("pauses"), mock.patch.object(nccl, "pause_counters") as pause:
    side = dist.new_group()
    dist.all_reduce(torch.ones(1))
    pause.reset_mock()
    dist.monitored_barrier(side)
    facts["pauses_for_barrier"] = [call.args[0] for call in pause.mock_calls]
    with contextlib.suppress(RuntimeError, ValueError):
        dist.all_gather([torch.ones(3)], torch.ones(1), group=side)
    dist.all_reduce(torch.ones(1), group=side)
    facts["pauses"] = [call.args[0] for call in pause.mock_calls]

pretend_nccl(lambda group: types.SimpleNamespace(name=lambda: "nccl2"))
with group_of_one("other_backend"):
    dist.all_reduce(torch.ones(1))

os.environ.update(RANKSCOPE_NCCL_PLUGIN="1", RANKSCOPE_DISABLE="watcher,scopes,nccl")
pretend_graphs(lambda graph, is_capturing: torch_cuda.set_capturing(is_capturing))
with group_of_one("plugin"):
    ends = iter([True, False, True, False])
    sessions.current.collective_begins.connect(lambda _: torch_cuda.start_collective(next(ends)))
    dist.all_reduce(torch.ones(1))
    dist.all_reduce(torch.ones(1))
    facts["plugin"] = rankscope.load("plugin").ranks[0].collectives["state"].tolist()
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    dist.all_reduce(torch.ones(1))
    graph.capture_end()
    dist.all_reduce(torch.ones(1))
    facts["host_callbacks"] = torch_cuda.host_callbacks()
    facts["after_capture"] = rankscope.load("plugin").ranks[0].collectives["start"].tolist()[-1]
os.environ["NCCL_PROFILER_PLUGIN"] = "/opt/other.so"
problem("other_plugin", "nccl_plugin")
print(json.dumps(facts))
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    # The scopes would see gloo's work end.
    environment = standin_environment(RANKSCOPE_DISABLE="watcher,scopes")
    job = run_script(tmp_path_factory.mktemp("nccl"), standin_job(JOB), env=environment)
    assert job.status == 0, job.stderr
    return job


@pytest.fixture(scope="module")
def facts(job):
    return json.loads(job.stdout)


def load(job, folder):
    return rankscope.load(job.script.parent / folder)


@pytest.mark.parametrize(
    ("folder", "reason"), [("no_nccl", "built without NCCL"), ("rccl", "on ROCm")]
)
def test_without_nccl_there_is_a_reason_and_no_gap(job, facts, folder, reason):
    assert reason in facts[folder]
    assert load(job, folder).gaps == []


def test_torchs_own_counters_are_read_until_the_group_is_destroyed(job, facts):
    assert facts["completed"] >= 1
    assert facts["completed_after_destroy"] is None
    run = load(job, "counted")
    assert (run.ranks[0].collectives["state"][0], run.gaps) == (State.DONE, [])


def test_calls_that_python_does_not_see_are_followed_too(facts):
    assert facts["completed_natively"] == 5


def test_counters_are_read_during_a_call_that_blocks(facts):
    assert facts["pauses_for_barrier"] == []


def test_a_refused_first_call_ends_its_pause_and_the_next_one_is_the_first(facts):
    assert facts["pauses"] == [True, False, True, False]


def test_an_error_of_ours_leaves_no_collective_open(facts):
    assert (facts["completed_before_error"], facts["completed_after_error"]) == (1, None)


def test_a_collective_that_an_abort_ends_has_not_finished(job):
    assert load(job, "aborted").ranks[0].collectives["state"].tolist() == [
        State.DONE,
        State.RETIRED,
    ]


@pytest.mark.parametrize(
    ("folder", "reason"),
    [
        ("recorder_off", "Flight Recorder is off"),
        ("survives", "counts failed calls as finished"),
        ("other_backend", "the nccl2 backend keeps no counters"),
    ],
)
def test_counters_that_cannot_be_used_are_a_gap(job, folder, reason):
    (gap,) = load(job, folder).gaps
    assert reason in gap.text


def test_counters_that_include_failed_calls_are_not_read(facts):
    assert facts["completed_if_errors_are_survived"] is None


def test_doctor_knows_the_versions_without_counters(monkeypatch):
    versions = ["2.4.1", "2.7.0+cu126", "2.7.1", "2.10.0+cu128", "2.11.0"]
    assert [bool(why_no_counters(version)) for version in versions] == [1, 0, 1, 1, 0]
    monkeypatch.setenv("TORCH_FR_BUFFER_SIZE", "2000")
    assert why_no_counters("2.9.1") is None
    monkeypatch.setenv("TORCH_FR_BUFFER_SIZE", "0")
    assert why_no_counters("2.13.0")


def test_nccl_finds_the_plugin_through_its_variable(facts):
    assert facts["plugin"] == [State.DONE, State.STARTED]


def test_the_plugin_adds_nothing_to_a_graph_and_then_reports_no_more(job, facts):
    assert (facts["host_callbacks"], facts["after_capture"]) == (0, UNKNOWN)
    assert "CUDA graphs" in load(job, "plugin").gaps[0].text


def test_another_plugin_is_not_displaced(facts):
    assert facts["other_plugin"] == "NCCL_PROFILER_PLUGIN names another plugin"
