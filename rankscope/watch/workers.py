"""Finds the processes that work for a rank, such as a DataLoader's, however they were started."""

import contextlib

import psutil

_TRACKERS = ("multiprocessing.resource_tracker", "torch_shm_manager")
_FORK_SERVER = "multiprocessing.forkserver"


def workers_of(pid: int) -> list[int]:
    """Its children, and under `forkserver` the server's children in place of the server."""
    workers: list[int] = []
    with contextlib.suppress(psutil.Error):
        for child in psutil.Process(pid).children():
            with contextlib.suppress(psutil.Error):
                command = " ".join(child.cmdline())
                if _FORK_SERVER in command and not _is_forked_from(child, pid):
                    workers += [worker.pid for worker in child.children()]
                elif not any(tracker in command for tracker in _TRACKERS):
                    workers.append(child.pid)
    return workers


def _is_forked_from(child: psutil.Process, pid: int) -> bool:
    """A rank that itself came from a fork server has the server's command line."""
    return bool(child.cmdline() == psutil.Process(pid).cmdline())
