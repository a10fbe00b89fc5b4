"""A two-node job, each node in network and host-name namespaces of its own."""

import contextlib
import os
import shutil
import subprocess
import sys

import psutil
import pytest
from support.effort import scaled
from support.jobs import job_environment, under_run, write_script
from support.samples import skip_outside_ci

import rankscope

JOB = """
import os, signal, sys, torch, torch.distributed as dist
dist.init_process_group("gloo")
for step in range(20):
    dist.all_reduce(torch.ones(4))
if dist.get_rank() == 3:
    print("stalling", flush=True)
    signal.pause()  # culprit
dist.all_reduce(torch.ones(4))
"""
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
def two_nodes(folder, namespaces, *options, mirror):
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
        with (folder / f"node{node}.log").open("w") as log:
            nodes.append(
                subprocess.Popen(
                    [*inside, *under_run([sys.executable, *job], *options)],
                    cwd=folder,
                    env=job_environment(GLOO_SOCKET_IFNAME="link0", RANKSCOPE_MIRROR=mirror),
                    stdout=subprocess.PIPE,
                    stderr=log,
                )
            )
    try:
        assert nodes[1].stdout.readline() == b"stalling\n", (folder / "node1.log").read_text()
        yield nodes
    finally:
        for node in nodes:
            kill_whole(node)
            node.communicate()


def kill_whole(node):
    with contextlib.suppress(psutil.Error):
        family = (
            [top := psutil.Process(node.pid), *top.children(recursive=True)]
            if node.poll() is None
            else []
        )
        # All are stopped first, so that none has time to react to another's death.
        for send in (psutil.Process.suspend, psutil.Process.kill):
            for process in family:
                send(process)


def errors(folder):
    return [
        one for one in rankscope.analyze(rankscope.load(folder / "dumps")) if one.severity != "info"
    ]


def test_a_stall_on_one_host_is_named_and_aborted_on_both(tmp_path, namespaces):
    with two_nodes(
        tmp_path, namespaces, "--hang-after", scaled("6", "10"), "--abort-on-hang", mirror="1"
    ) as nodes:
        assert [node.wait() for node in nodes] == [124, 124]
    (finding,) = errors(tmp_path)
    assert (finding.kind, finding.culprits, finding.victims) == ("stall", (3,), (0, 1, 2))
    assert (finding.machines[0].host, finding.locations[0].line) == ("node1", 8)
    assert "rank 3 is stuck at job.py:8" in (tmp_path / "node0.log").read_text()


@pytest.mark.full
def test_a_host_that_is_killed_whole_is_the_crash(tmp_path, namespaces):
    with two_nodes(tmp_path, namespaces, mirror="0") as nodes:
        kill_whole(nodes[1])
        assert nodes[0].wait() == 1
    (finding,) = errors(tmp_path)
    assert (finding.kind, finding.culprits, finding.victims) == ("crash", (2, 3), (0, 1))
    assert any("every rank on node1" in line for line in finding.evidence)
