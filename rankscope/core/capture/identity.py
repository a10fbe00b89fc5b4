"""Who this process is. Of the environment, only the variables named here reach a dump."""

import enum
import os
import socket
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

RUN_ID = "RANKSCOPE_RUN_ID"
ANCESTORS = "RANKSCOPE_ANCESTORS"
"""The tokens of the recorded processes from which this one descends."""
COMMAND = "RANKSCOPE_COMMAND_ID"
"""Equal each time that `run` starts the same job."""
MOST_LINKS = 8
"""A process notes only that many of the links to its dump."""

_RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
_LAUNCH_VARIABLES = {
    "OMPI_COMM_WORLD_RANK": ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"),
    "PMI_RANK": ("PMI_KVSNAME", "PMI_JOBID"),
    "SLURM_PROCID": ("SLURM_JOB_ID", "SLURM_STEP_ID"),
}


class Standing(enum.IntEnum):
    """How sure it is that a process is a rank, and not a launcher or a helper."""

    CANDIDATE = 0
    TRAINING = 1
    """It finished a step, or entered `profile`."""
    MEMBER = 2
    """It joined, or began to join, a process group."""


def rank_from_environment(variables: Mapping[str, str] = os.environ) -> tuple[int, int] | None:
    for rank_name, size_name in _RANK_VARIABLES:
        rank, size = variables.get(rank_name, ""), variables.get(size_name, "")
        if rank.isdecimal() and size.isdecimal() and int(rank) < int(size):
            return int(rank), int(size)
    return None


def launch_id() -> str | None:
    """Names the `srun` or `mpirun` that gave this process its rank, alike on all hosts.

    One that only started a shell or a launcher may have many jobs under it, and names none.
    """
    if chosen := os.environ.get("RANKSCOPE_JOB"):
        return chosen
    seat = tuple(map(str, rank_from_environment() or ()))
    for rank_name, size_name in _RANK_VARIABLES[1:]:
        values = [os.environ.get(name, "") for name in _LAUNCH_VARIABLES[rank_name]]
        if any(values) and seat == (os.environ.get(rank_name), os.environ.get(size_name)):
            return "/".join([rank_name, *values])
    return None


def master_address() -> str | None:
    host, port = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")
    return f"{host}:{port}" if host and port else None


def boot_id() -> str:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return ""


def describe_process() -> dict[str, Any]:
    import rankscope

    rank, world_size = rank_from_environment() or (None, None)
    host = socket.gethostname()
    return {
        "host": host,
        "pid": os.getpid(),
        "parent_pid": os.getppid(),
        "boot": boot_id(),
        "pid_namespace": namespace("pid"),
        # Time namespaces shift the monotonic clock, and a restored snapshot repeats a boot id.
        "clock": f"{host}/{boot_id()}/{namespace('time')}",
        "network": f"{boot_id()}/{namespace('net')}",
        "script": os.path.basename(sys.argv[0]) if getattr(sys, "argv", None) else "",
        "token": os.urandom(6).hex(),
        "ancestors": os.environ.get(ANCESTORS, "").split(),
        "run": os.environ.get(RUN_ID),
        "command": os.environ.get(COMMAND),
        "launch": launch_id(),
        "rank": rank,
        "world_size": world_size,
        "master": master_address(),
        "rendezvous": None,
        "restarts": os.environ.get("TORCHELASTIC_RESTART_COUNT"),
        "standing": Standing.CANDIDATE,
        "versions": {"rankscope": rankscope.__version__, "python": sys.version.split()[0]},
    }


def namespace(kind: str) -> str:
    try:
        return os.readlink(f"/proc/self/ns/{kind}")
    except OSError:
        return ""
