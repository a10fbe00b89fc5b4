"""Puts the stacks that somebody took of a job into the run."""

from collections.abc import Sequence

from rankscope.core.model.frames import Frame
from rankscope.core.model.process import ThreadState
from rankscope.core.model.run import Run
from rankscope_flight_recorder.readers.logs.causes import job_went_on
from rankscope_flight_recorder.readers.logs.evidence import Evidence, StackDump, Thread
from rankscope_flight_recorder.readers.logs.facts import UnrankedProcess
from rankscope_flight_recorder.readers.logs.identities import Identities


def add_threads(logs: Sequence[Evidence], identities: Identities, run: Run) -> bool:
    """Whether there were any."""
    dumps = [
        dump
        for log in logs
        for dump in log.stack_dumps
        if _frames(dump) and not _is_launcher(dump) and not job_went_on(log, dump.line, dump.doubt)
    ]
    of_rank: dict[int | None, list[StackDump]] = {}
    for dump in dumps:
        of_rank.setdefault(identities.rank_of(dump.line), []).append(dump)
    unranked = of_rank.pop(None, [])
    for number, found in of_rank.items():
        assert number is not None
        pids = {dump.line.origin.pid for dump in found if not _is_worker(dump)} - {None}
        if len(pids) > 1:  # the same local rank on several nodes
            unranked += found
        elif not (rank := run.rank(number)).threads:
            rank.threads = _threads(found)
            rank.quotes = rank.quotes or [found[0].line.quote()]
            rank.process.pid = rank.process.pid or next(iter(pids), None)
    latest = {dump.line.origin.pid or dump: dump for dump in sorted(unranked, key=_has_python)}
    for dump in latest.values():
        if not _is_worker(dump):
            main = next(thread for thread in _threads([dump]) if thread.is_main)
            run.facts.add(UnrankedProcess(dump.line.origin.pid, main, dump.line.quote()))
    return bool(dumps)


def _threads(dumps: list[StackDump]) -> list[ThreadState]:
    """The last Python stacks of the process, its last native stacks, and its workers'."""
    own = {_has_python(dump): dump for dump in dumps if not _is_worker(dump)}
    workers = {dump.line.origin.pid: dump for dump in dumps if _is_worker(dump)}
    threads = []
    for index, has_python in enumerate(sorted(own, reverse=True)):
        main = _main_thread(own[has_python]) if index == 0 else None
        for thread in own[has_python].threads.values():
            threads.append(
                ThreadState(thread.id, thread.name, tuple(thread.frames), thread is main)
            )
    for pid, dump in workers.items():
        main = _main_thread(dump)
        threads.append(
            ThreadState(main.id, main.name, tuple(main.frames), True, worker_pid=pid or 0)
        )
    return threads


def _main_thread(dump: StackDump) -> Thread:
    def likelihood(thread: Thread) -> tuple[bool, ...]:
        outermost = thread.frames[-1].function if thread.frames else ""
        return (
            bool(thread.frames),
            thread.name == "MainThread" or thread.id in (1, dump.line.origin.pid),
            outermost in ("<module>", "_run_module_as_main", "_start", "main"),
        )

    # faulthandler and gdb list it last.
    return max(reversed(dump.threads.values()), key=likelihood)


def _frames(dump: StackDump) -> list[Frame]:
    return [frame for thread in dump.threads.values() for frame in thread.frames]


def _has_python(dump: StackDump) -> bool:
    return any(not frame.native for frame in _frames(dump))


def _is_worker(dump: StackDump) -> bool:
    return any(frame.function == "_worker_loop" for frame in _frames(dump))


def _is_launcher(dump: StackDump) -> bool:
    return any(frame.function == "launch_agent" for frame in _frames(dump))
