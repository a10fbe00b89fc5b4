"""Each script in examples/ does what it says, under the commands in its docstring."""

import ast
import os
import shlex
import shutil
import socket
import sys
import sysconfig

from support.effort import IS_FULL
from support.jobs import finish, write_script
from support.samples import ROOT

# Spelled out, so that the fork server recognises them.
PROGRAMS = {"python": [sys.executable], "rankscope": [sys.executable, "-m", "rankscope"]}
# torchrun imports torch once more for each rank, so only `make test-full` uses the real one.
FORKING_TORCHRUN = """
import os, runpy, sys, torch.multiprocessing
_, option, size, script = sys.argv
assert option == "--nproc-per-node"

def start(rank):
    os.environ["RANK"] = str(rank)
    runpy.run_path(script, run_name="__main__")

port = os.environ["PET_MASTER_PORT"]
os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port, WORLD_SIZE=size)
torch.multiprocessing.start_processes(start, nprocs=int(size), start_method="fork")
"""


def follow_docstring(name, folder):
    shutil.copytree(ROOT / "examples", folder / "examples")
    script = folder / "examples" / name
    lines = ast.get_docstring(ast.parse(script.read_text())).splitlines()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    path = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]
    variables = {"PATH": path, "PET_MASTER_PORT": str(port)}
    programs = dict(PROGRAMS)
    if not IS_FULL:
        programs["torchrun"] = [sys.executable, write_script(folder, FORKING_TORCHRUN, "fork.py")]
    stdout = ""
    for line in (line[2:] for line in lines if line.startswith("$ ")):
        command = [part for word in shlex.split(line) for part in programs.get(word, [word])]
        job = finish(command, folder / name, variables)
        stdout += job.stdout
        if job.status:
            break
    return job._replace(stdout=stdout, script=script)


def test_the_profiled_loop(tmp_path):
    job = follow_docstring("profiled_loop.py", tmp_path)
    assert job.status == 0, job.stderr
    assert "DataLoader" in job.stdout and (tmp_path / "trace.pftrace").exists()
    assert job.findings() == [] and job.load().ranks[0].process.step == 40


def test_the_hang(tmp_path):
    job = follow_docstring("hang.py", tmp_path)
    [stall] = job.findings()
    assert (job.status, stall.kind, stall.culprits, stall.step) == (124, "stall", (1,), 7)
    assert stall.locations[0].line == job.line("batches.get()")


def test_the_leak(tmp_path):
    job = follow_docstring("leak.py", tmp_path)
    [leak] = job.findings()
    assert (job.status, leak.kind) == (0, "leak")
    assert leak.locations[0].line == job.line("predictions.append")
    assert "predictions" in " ".join(leak.evidence)
