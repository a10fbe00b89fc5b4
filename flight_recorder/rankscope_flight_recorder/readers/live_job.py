"""Finds the ranks of a job that runs without us, and reads their stacks into a `Run`."""

import contextlib
import os
import socket
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import psutil

from rankscope.core.capture.identity import rank_from_environment
from rankscope.core.errors import UsageError
from rankscope.core.model.frames import Frame, Stack, user_frame
from rankscope.core.model.process import Process, ThreadState
from rankscope.core.model.run import Gap, Run
from rankscope.core.text import counted
from rankscope_flight_recorder.readers.py_spy import PySpyError, dump_threads

_BACKEND_THREADS = ("pt_gloo_", "gloo_tcp_", "pt_nccl_", "pt_xccl_")
_JOB_VARIABLES = (("MASTER_ADDR", "MASTER_PORT"), ("SLURM_JOB_ID", "SLURM_STEP_ID"))
_LOOKS = 4
_BETWEEN_LOOKS_S = 0.4


def find_ranks(pid: int | None) -> list[psutil.Process]:
    jobs: dict[object, list[psutil.Process]] = {}
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if _is_rank(process):
                variables = process.environ()
                keys = (tuple(map(variables.get, names)) for names in _JOB_VARIABLES)
                jobs.setdefault(next(filter(all, keys), process.ppid()), []).append(process)
    _join_launching_ranks(jobs)
    chosen = [
        ranks
        for ranks in jobs.values()
        if pid is None or any(_descends(rank, pid) for rank in ranks)
    ]
    if len(chosen) == 1:
        return chosen[0]
    if chosen:
        choices = "; ".join(f"{ranks[0].pid} ({counted(len(ranks), 'rank')})" for ranks in chosen)
        raise UsageError(f"several jobs are running; give a process of one: {choices}")
    if pid is None:
        raise UsageError("found no running ranks of yours on this host; give a process id")
    if not psutil.pid_exists(pid):
        raise UsageError(f"there is no process {pid}")
    return [psutil.Process(pid)]


def _is_rank(process: psutil.Process) -> bool:
    """By the threads of a process group or, before it has one, by what its launcher set."""
    if process.pid == os.getpid() or process.status() == psutil.STATUS_ZOMBIE:
        return False
    if _has_a_group(process):
        return True
    place = _place(process)
    if not any(place) or not _is_python(process):
        return False
    # Workers inherit their rank's variables, and a launcher has those of its Slurm task.
    relatives = filter(_is_python, process.parents()[:3])
    if any(_place(parent) == place for parent in relatives):
        return False
    children = filter(_is_python, process.children())
    return all(_place(child) == place and not _has_a_group(child) for child in children)


def _has_a_group(process: psutil.Process) -> bool:
    names = (path.read_text() for path in Path(f"/proc/{process.pid}/task").glob("*/comm"))
    return any(name.startswith(_BACKEND_THREADS) for name in names)


def _place(process: psutil.Process) -> tuple[object, object]:
    variables = process.environ()
    return variables.get("LOCAL_RANK"), rank_from_environment(variables)


def _is_python(process: psutil.Process) -> bool:
    return "python" in os.path.basename(process.exe())


def _join_launching_ranks(jobs: dict[object, list[psutil.Process]]) -> None:
    """Lightning's rank 0 starts the others, and has none of their variables itself."""
    for key, ranks in list(jobs.items()):
        for others in jobs.values():
            if len(ranks) == 1 and others is not ranks and others[0].ppid() == ranks[0].pid:
                others.insert(0, jobs.pop(key)[0])
                break


def _descends(process: psutil.Process, pid: int) -> bool:
    return pid in (process.pid, *(parent.pid for parent in process.parents()))


class Sample(NamedTuple):
    run: Run
    is_moving: bool
    """Most ranks moved between a few looks."""
    names: dict[int, str] | None
    """Set if the global ranks are not known. The run's numbers are then only keys to these."""


def sample_job(processes: list[psutil.Process]) -> Sample:
    run, moved = Run(), 0
    variables = [process.environ() for process in processes]
    ranks = global_ranks(variables)
    if not ranks and _were_spawned_as_a_whole_job(processes, variables):
        ranks = list(range(len(processes)))
        run.gaps.append(
            Gap("the processes do not show their ranks, so they are numbered by their ids")
        )
    numbers = ranks or list(range(len(processes)))
    names = None if ranks else dict(enumerate(map(_name, processes, variables)))
    if ranks:
        run.world_size = max(map(_world_size, variables)) or None
    with ThreadPoolExecutor(8) as pool:
        looks = []
        for look in range(_LOOKS):
            time.sleep(_BETWEEN_LOOKS_S if look else 0)
            looks.append(list(pool.map(_main_stack, processes)))
    for number, process, seen in zip(numbers, processes, zip(*looks, strict=True), strict=True):
        stacks = [stack for stack in seen if not isinstance(stack, PySpyError)]
        if not stacks:
            run.gaps.append(Gap(str(seen[0]), number))
            continue
        rank = run.rank(number)
        rank.process = Process(host=socket.gethostname(), pid=process.pid)
        rank.threads = [ThreadState(process.pid, "MainThread", stacks[-1], is_main=True)]
        moved += len({user_frame(stack) for stack in stacks}) > 1
    if not run.ranks:
        raise UsageError(run.gaps[0].text)
    return Sample(run, moved * 2 > len(run.ranks), names)


def global_ranks(variables: Sequence[Mapping[str, str]]) -> list[int] | None:
    """Of the processes with these environments. None unless each one's is certain."""
    stated = [rank_from_environment(environment) for environment in variables]
    ranks = [place[0] for place in stated if place]
    if not ranks:
        ranks = _numbers([environment.get("RANK", "") for environment in variables])
    # Children of `spawn` all inherit one rank, which is their node's or their task's.
    if len(set(ranks)) == len(variables):
        return ranks
    # Lightning's rank 0 sets these for the others only.
    local_ranks = _numbers([environment.get("LOCAL_RANK", "0") for environment in variables])
    world_size = max(map(_world_size, variables))
    is_whole_job = world_size == len(variables) or (not world_size and len(variables) == 1)
    return local_ranks if is_whole_job and sorted(local_ranks) == [*range(len(variables))] else None


def _were_spawned_as_a_whole_job(
    processes: list[psutil.Process], variables: Sequence[Mapping[str, str]]
) -> bool:
    """`spawn` starts its ranks in order. They are all here if none talks to another host."""
    if any(
        _world_size(environment) > 1 or "LOCAL_RANK" in environment for environment in variables
    ):
        return False
    pids = {process.pid for process in processes}
    connections = [link for link in psutil.net_connections("tcp") if link.pid in pids]
    return bool(connections) and all(
        not link.raddr or not link.laddr or link.raddr.ip == link.laddr.ip for link in connections
    )


def _numbers(texts: list[str]) -> list[int]:
    return [int(text) for text in texts if text.isdecimal()]


def _world_size(variables: Mapping[str, str]) -> int:
    stated = _numbers([variables.get("WORLD_SIZE", "")])
    return stated[0] if stated else (rank_from_environment(variables) or (0, 0))[1]


def _name(process: psutil.Process, variables: Mapping[str, str]) -> str:
    local_rank = variables.get("LOCAL_RANK")
    return f"process {process.pid}" + (f" (local rank {local_rank})" if local_rank else "")


def _main_stack(process: psutil.Process) -> Stack | PySpyError:
    try:
        threads = dump_threads(process.pid, native=False)
    except PySpyError as error:
        return error
    main = [thread for thread in threads if thread["id"] == process.pid] or threads[-1:]
    return tuple(Frame(*frame) for thread in main for frame in thread["frames"])
