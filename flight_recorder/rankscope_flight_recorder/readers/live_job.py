"""Finds the ranks of a job that runs without us, and reads their stacks into a `Run`."""

import contextlib
import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from rankscope.core.errors import UsageError
from rankscope.core.model.frames import Frame, Stack, user_frame
from rankscope.core.model.process import Process, ThreadState
from rankscope.core.model.run import Gap, Run
from rankscope.core.text import counted
from rankscope_flight_recorder.readers.py_spy import PySpyError, dump_threads

_BACKEND_THREADS = ("pt_gloo_", "gloo_tcp_", "pt_nccl_", "pt_xccl_")
_LOOKS = 4
_BETWEEN_LOOKS_S = 0.4


def find_ranks(pid: int | None) -> list[psutil.Process]:
    jobs: dict[object, list[psutil.Process]] = {}
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if _is_rank(process):
                variables = process.environ()
                master = variables.get("MASTER_ADDR"), variables.get("MASTER_PORT")
                jobs.setdefault(master if all(master) else process.ppid(), []).append(process)
    _join_launching_ranks(jobs)
    found = [
        ranks for ranks in jobs.values() if pid is None or any(_descends(one, pid) for one in ranks)
    ]
    if len(found) == 1:
        return found[0]
    if found:
        choices = "; ".join(f"{ranks[0].pid} ({counted(len(ranks), 'rank')})" for ranks in found)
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
    names = (path.read_text() for path in Path(f"/proc/{process.pid}/task").glob("*/comm"))
    if any(name.startswith(_BACKEND_THREADS) for name in names):
        return True
    own = process.environ().get("LOCAL_RANK")
    if own is None or not _is_python(process):
        return False
    # Workers inherit their rank's variables.
    return not any(
        _is_python(one) and one.environ().get("LOCAL_RANK") == own for one in process.parents()[:3]
    )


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


def sample_job(processes: list[psutil.Process]) -> tuple[Run, bool]:
    """The ranks' stacks, and whether most ranks moved between a few looks."""
    run, moved = Run(), 0
    numbers = _numbers(processes, run)
    with ThreadPoolExecutor(8) as pool:
        looks = []
        for look in range(_LOOKS):
            time.sleep(_BETWEEN_LOOKS_S if look else 0)
            looks.append(list(pool.map(_main_stack, processes)))
    for number, process, seen in zip(numbers, processes, zip(*looks, strict=True), strict=True):
        stacks = [one for one in seen if not isinstance(one, PySpyError)]
        if not stacks:
            run.gaps.append(Gap(str(seen[0]), number))
            continue
        rank = run.rank(number)
        rank.process = Process(host=socket.gethostname(), pid=process.pid)
        rank.threads = [ThreadState(process.pid, "MainThread", stacks[-1], is_main=True)]
        moved += len({user_frame(stack) for stack in stacks}) > 1
    if not run.ranks:
        raise UsageError(run.gaps[0].text)
    return run, moved * 2 > len(run.ranks)


def _numbers(processes: list[psutil.Process], run: Run) -> list[int]:
    variables = [process.environ() for process in processes]
    sizes = [int(one["WORLD_SIZE"]) for one in variables if one.get("WORLD_SIZE", "").isdecimal()]
    run.world_size = max(sizes, default=None)
    given = [one.get("RANK") or one.get("LOCAL_RANK") or "0" for one in variables]
    if len(set(given)) == len(given) and all(map(str.isdecimal, given)):
        return [int(one) for one in given]
    run.gaps.append(
        Gap("the processes do not show their ranks, so they are numbered in the order of their ids")
    )
    return list(range(len(processes)))


def _main_stack(process: psutil.Process) -> Stack | PySpyError:
    try:
        threads = dump_threads(process.pid, native=False)
    except PySpyError as error:
        return error
    main = [thread for thread in threads if thread["id"] == process.pid] or threads[-1:]
    return tuple(Frame(*frame) for thread in main for frame in thread["frames"])
