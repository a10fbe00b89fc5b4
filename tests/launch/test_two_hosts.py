"""A two-node job, each node in network and host-name namespaces of its own."""

import contextlib
import json
import os
import shutil
import subprocess
import sys

import psutil
import pytest
from support.effort import scaled
from support.jobs import job_environment, under_run, write_script
from support.live_jobs import until
from support.samples import skip_outside_ci

import rankscope
from rankscope.core.errors import InputError

JOB = """
import os, signal, sys, torch, torch.distributed as dist
fault, guilty = os.environ["FAULT"], os.environ["RANK"] == os.environ["GUILTY"]
print("starting", flush=True)
if fault == "late" and guilty:
    signal.pause()
dist.init_process_group("gloo")
for step in range(200):
    is_odd = fault == "mismatch" and guilty and step == 5
    dist.all_reduce(torch.ones(4), dist.ReduceOp.MAX if is_odd else dist.ReduceOp.SUM)
print("trained", flush=True)
while fault == "mismatch":
    dist.all_reduce(torch.ones(4))
if guilty:
    print("stalling", flush=True)
    signal.pause()  # culprit
dist.all_reduce(torch.ones(4))
"""
HANG_AFTER = ("--hang-after", scaled("6", "10"))
ADDRESSES = ("10.213.0.1", "10.213.0.2")
# Like torchrun, but a node imports torch once and not three times.
LAUNCHER = f"""
import os, runpy, sys, time, torch.multiprocessing

def start(index):
    os.environ["RANK"] = str(2 * int(sys.argv[1]) + index)
    runpy.run_path(sys.argv[2])

open(f"ready{{sys.argv[1]}}", "w").close()
while not (os.path.exists("ready0") and os.path.exists("ready1")):  # or an import would be a hang
    time.sleep(0.05)
os.environ.update(MASTER_ADDR="{ADDRESSES[0]}", MASTER_PORT="29500", WORLD_SIZE="4")
torch.multiprocessing.start_processes(start, nprocs=2, start_method="fork")
"""


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


@pytest.fixture
def namespaces():
    names = [f"rankscope-test-{os.getpid()}-{node}" for node in range(2)]
    with contextlib.ExitStack() as undo:
        try:
            for name in names:
                ip("netns", "add", name)
                undo.callback(ip, "netns", "delete", name)
        except (OSError, subprocess.CalledProcessError):
            skip_outside_ci("needs iproute2 and root")
        ip(
            "-n",
            names[0],
            "link",
            "add",
            "link0",
            "type",
            "veth",
            "peer",
            "name",
            "link0",
            "netns",
            names[1],
        )
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "link0")
            ip("-n", name, "link", "set", "link0", "up")
            ip("-n", name, "link", "set", "lo", "up")
        yield names


@contextlib.contextmanager
def two_nodes(folder, namespaces, *options, mirror="0", shared=True, fault="stall", guilty=3):
    script = write_script(folder, JOB)
    hosts = write_script(
        folder,
        "".join(
            f"{one} node{at} ::ffff:{one}\n::ffff:{one} node{at}\n"
            for at, one in enumerate(ADDRESSES)
        ),
        "hosts",
    )
    launcher = write_script(folder, LAUNCHER, "launcher.py")
    nodes = []
    for node, name in enumerate(namespaces):
        where = [f"--node-rank={node}", f"--master-addr={ADDRESSES[0]}", "--master-port=29500"]
        torchrun = ["-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2", *where]
        job = scaled([launcher, str(node), script], [*torchrun, script])
        # `ip netns exec` has given it mounts of its own, so no name is ever looked up outside.
        as_host = f'mount --bind {hosts} /etc/hosts && hostname node{node} && exec "$@"'
        inside = [
            "ip",
            "netns",
            "exec",
            name,
            shutil.which("unshare"),
            "--uts",
            "sh",
            "-c",
            as_host,
            "sh",
        ]
        output = ("-o", "dumps" if shared else f"dumps{node}")
        variables = {"GLOO_SOCKET_IFNAME": "link0", "FAULT": fault, "GUILTY": str(guilty)}
        with (folder / f"node{node}.log").open("w") as log:
            nodes.append(
                subprocess.Popen(
                    [*inside, *under_run([sys.executable, *job], *options, *output)],
                    cwd=folder,
                    env=job_environment(RANKSCOPE_MIRROR=mirror, **variables),
                    stdout=subprocess.PIPE,
                    stderr=log,
                )
            )
    try:
        awaited = b"starting" if fault == "late" else b"trained"
        assert any(awaited in line for line in nodes[1].stdout), log_of(folder, 1)
        yield nodes
    finally:
        for node in nodes:
            kill_whole(node)
            node.communicate()


def log_of(folder, node):
    return " ".join((folder / f"node{node}.log").read_text().split())


def freeze_whole(node):
    family = []
    with contextlib.suppress(psutil.Error):
        if node.poll() is None:
            family = [top := psutil.Process(node.pid), *top.children(recursive=True)]
    for process in family:
        with contextlib.suppress(psutil.Error):
            process.suspend()
    return family


def kill_whole(node):
    # All are stopped first, so that none has time to react to another's death.
    for process in freeze_whole(node):
        with contextlib.suppress(psutil.Error):
            process.kill()


def errors(folder):
    findings = rankscope.analyze(rankscope.load(folder / "dumps"))
    return [finding for finding in findings if finding.severity != "info"]


def calls_of_rank_0(dumps):
    with contextlib.suppress(InputError, KeyError):
        return len(rankscope.load(dumps).ranks[0].collectives)


def live_findings(dumps):
    """Those of the first verdict that was saved there."""
    saved = until(lambda: sorted(dumps.glob("verdict-*.json"), key=os.path.getmtime))
    findings = json.loads(saved[0].read_text())["findings"]
    return [finding for finding in findings if finding["severity"] != "info"]


@pytest.mark.full
def test_a_stall_on_one_host_is_named_and_aborted_on_both(tmp_path, namespaces):
    with two_nodes(tmp_path, namespaces, *HANG_AFTER, "--abort-on-hang", mirror="1") as nodes:
        assert [node.wait() for node in nodes] == [124, 124]
    (finding,) = errors(tmp_path)
    assert (finding.kind, finding.culprits, finding.victims) == ("stall", (3,), (0, 1, 2))
    assert (finding.machines[0].host, finding.locations[0].line) == ("node1", 16)
    assert "rank 3 is stuck at job.py:16" in log_of(tmp_path, 0).lower()


@pytest.mark.parametrize("guilty", [0, pytest.param(3, marks=pytest.mark.full)])
def test_the_live_verdict_needs_no_shared_folder(tmp_path, namespaces, guilty):
    options = (*HANG_AFTER, "--abort-on-hang")
    with two_nodes(tmp_path, namespaces, *options, shared=False, guilty=guilty) as nodes:
        assert [node.wait() for node in nodes] == [124, 124]
    (finding,) = live_findings(tmp_path / "dumps0")
    assert (finding["kind"], finding["culprits"], finding["suspects"]) == ("stall", [guilty], [])
    assert finding["victims"] == sorted({0, 1, 2, 3} - {guilty})
    assert finding["machines"][0]["host"] == f"node{guilty // 2}"
    for node in range(2):
        assert f"rank {guilty} is stuck at job.py:16" in log_of(tmp_path, node).lower()
        assert "not accounted for" not in log_of(tmp_path, node)


@pytest.mark.full
@pytest.mark.parametrize(
    ("fault", "kind", "line"), [("late", "stall", 6), ("mismatch", "mismatch", 10)]
)
def test_other_faults_are_found_without_a_shared_folder(tmp_path, namespaces, fault, kind, line):
    with two_nodes(tmp_path, namespaces, *HANG_AFTER, shared=False, fault=fault):
        (finding,) = live_findings(tmp_path / "dumps0")
    assert (finding["kind"], finding["culprits"]) == (kind, [3])
    assert finding["locations"][0]["line"] == line


@pytest.mark.full
@pytest.mark.parametrize("shared", [False, True])
def test_another_host_judges_when_that_of_rank_0_freezes_with_the_store(
    tmp_path, namespaces, shared
):
    options = ("--hang-after", "25", "--abort-on-hang")
    with two_nodes(tmp_path, namespaces, *options, shared=shared, mirror="1", guilty=0) as nodes:
        until(lambda: calls_of_rank_0(tmp_path / ("dumps" if shared else "dumps0")) == 200)
        freeze_whole(nodes[0])
        assert nodes[1].wait() == 124
    findings = live_findings(tmp_path / ("dumps" if shared else "dumps1"))
    blamed = {rank for finding in findings for rank in finding["culprits"] + finding["suspects"]}
    assert 0 in blamed <= {0, 1} and not any(1 in finding["culprits"] for finding in findings)
    assert "does not answer" in log_of(tmp_path, 1)
    assert ("job.py:16" in log_of(tmp_path, 1)) == shared


@pytest.mark.full
def test_a_host_that_is_killed_whole_is_the_crash(tmp_path, namespaces):
    with two_nodes(tmp_path, namespaces) as nodes:
        kill_whole(nodes[1])
        assert nodes[0].wait() == 1
    (finding,) = errors(tmp_path)
    assert (finding.kind, finding.culprits, finding.victims) == ("crash", (2, 3), (0, 1))
    assert any("every rank on node1" in line for line in finding.evidence)
