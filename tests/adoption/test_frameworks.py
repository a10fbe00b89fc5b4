"""Scripts that never mention rankscope, on two CPU ranks that accumulate three batches a step."""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from support.jobs import finish, under_run

from rankscope.core.model.phase import Phase
from rankscope.core.timing.phases import phases

STEPS = 8
FAULTY_STEP = 5
LAUNCHERS = {
    "lightning": [],
    # Without --multi_gpu it starts one process. The script itself asks for the CPU.
    "accelerate": ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", "2"],
    "transformers": ["-m", "torch.distributed.run", "--nproc-per-node", "2"],
    "deepspeed": ["-m", "torch.distributed.run", "--nproc-per-node", "2"],
    "ray": [],
}
PHASES = {
    "lightning": {Phase.EVALUATION, Phase.CHECKPOINT},
    "transformers": {Phase.EVALUATION, Phase.CHECKPOINT},
    "deepspeed": {Phase.CHECKPOINT},
}
# With no network but loopback, and no process left once the command has ended.
ISOLATED = [
    *("unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"),
    *("sh", "-c", 'ip link set lo up && "$@"; exit $?', "sh"),
]


@pytest.fixture
def start(tmp_path):
    # Given no cluster file, Ray asks the clouds' metadata services where it is, statistics or not.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")

    def start(framework, *options, fault="", steps=STEPS, recorded=True, **variables):
        script = Path(shutil.copy(Path(__file__).parent / f"jobs/with_{framework}.py", tmp_path))
        command = [sys.executable, *LAUNCHERS[framework], script]
        with tempfile.TemporaryDirectory() as short_enough_for_sockets:
            variables |= {
                "FAULT": fault,
                "STEPS": str(steps),
                "HOME": str(tmp_path),
                "HF_HUB_OFFLINE": "1",
                "RAY_TMPDIR": short_enough_for_sockets,
                "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "600",
                "RAY_USAGE_STATS_ENABLED": "0",
                "RAY_worker_niceness": "0",  # or they starve on a busy machine
                "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # so it looks for no outside address
            }
            command = under_run(command, *options) if recorded else command
            return finish([*ISOLATED, *command], script, variables)

    return start


def assert_healthy(job, first_step, steps):
    assert job.status == 0, job.stderr
    assert job.findings("error", "warning") == []
    run = job.load()
    assert sorted(run.ranks) == [0, 1]
    for rank in run:
        assert rank.steps["step"].tolist() == list(range(first_step, steps))
        assert rank.process.step == steps


def assert_blames_rank_one(job, kind):
    [finding] = job.findings("error")
    assert (finding.kind, finding.step) == (kind, FAULTY_STEP)
    assert (list(finding.culprits), list(finding.suspects)) == ([1], [])
    where = finding.locations[0]
    assert (where.file, where.line) == (str(job.script), job.line(f"# {kind}"))


@pytest.mark.parametrize("framework", LAUNCHERS)
def test_a_healthy_job_has_its_steps_and_no_finding(start, framework):
    job = start(framework)
    assert_healthy(job, 0, STEPS)
    assert {finding.kind for finding in job.findings("info")} <= {"hint", "pause"}
    assert len(list(job.dumps.glob("*.rsdump"))) == 2
    recorded_phases = {row["kind"] for row in phases(job.load())[0]} - {Phase.STARTUP}
    assert recorded_phases == PHASES.get(framework, set())
    if framework in ("lightning", "transformers", "deepspeed"):
        assert_healthy(start(framework, steps=STEPS + 4), STEPS, STEPS + 4)  # from its checkpoint


@pytest.mark.parametrize("framework", ["lightning", "transformers"])
def test_a_healthy_job_has_no_finding_under_all_sanitizers(start, framework):
    assert_healthy(start(framework, "--sanitize", "all", steps=60), 0, 60)


@pytest.mark.parametrize("stage", ["2", "3"])
def test_so_has_deepspeed_with_or_without_its_parameters_partitioned(start, stage):
    assert_healthy(start("deepspeed", "--sanitize", "all", steps=20, ZERO_STAGE=stage), 0, 20)


@pytest.mark.parametrize("framework", LAUNCHERS)
def test_a_stall_is_found_on_the_users_line(start, framework):
    job = start(framework, "--hang-after", "20", "--abort-on-hang", fault="stall")
    assert job.status == 124, job.stderr
    assert_blames_rank_one(job, "stall")


@pytest.mark.parametrize("framework", LAUNCHERS)
def test_a_crash_is_found_on_the_users_line(start, framework):
    job = start(framework, fault="crash")
    assert job.status not in (0, 124), job.stderr
    assert_blames_rank_one(job, "crash")


def test_a_runtime_environment_reaches_workers_that_run_did_not_start(start, tmp_path):
    runtime_env = {
        "worker_process_setup_hook": "rankscope.autostart.arm",
        "env_vars": {"RANKSCOPE_OUTPUT": str(tmp_path / "dumps")},
    }
    # This is how `ray job submit` hands it to the script.
    submitted = {"RAY_JOB_CONFIG_JSON_ENV_VAR": json.dumps({"runtime_env": runtime_env})}
    job = start("ray", fault="crash", recorded=False, **submitted)
    assert_blames_rank_one(job, "crash")
    assert len(list(job.dumps.glob("*.rsdump"))) == 2
