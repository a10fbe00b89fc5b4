"""Records what only their own host can see of ranks that stand still."""

import contextlib
import threading
import time
from typing import Any

from rankscope.core.dump.reader import run_of
from rankscope.core.dump.recorded_process import RecordedProcess
from rankscope.core.dump.threads import thread_rows
from rankscope.core.errors import InputError
from rankscope.core.model.kernel_waits import KernelWait, KernelWaits
from rankscope.core.model.run import Rank, Run
from rankscope.core.text import duration
from rankscope.watch.announcer import Announcer
from rankscope.watch.attempt_files import AttemptFiles
from rankscope.watch.kernel_waits import BlockedThread
from rankscope.watch.local_ranks import IDLE_AFTER_S, LocalRank
from rankscope.watch.workers import workers_of
from rankscope_flight_recorder.readers.py_spy import PySpyError, dump_threads
from rankscope_flight_recorder.verdict.job_state import job_state
from rankscope_flight_recorder.verdict.last_rank import is_left_behind
from rankscope_flight_recorder.verdict.standing.activity import (
    WarmUp,
    main_stack,
    stands_still,
    warm_up_in,
)
from rankscope_flight_recorder.verdict.standing.agents import Agent, Part

_EARLY = 0.6  # of hang-after, so that py-spy has answered when the verdict is due
_ASK_KERNEL_EVERY_S = 0.5
_MOST_WORKERS = 16
_MOST_THREADS = 32
_MOST_FRAMES = 12


class IdleRanks:
    def __init__(self, files: AttemptFiles, announcer: Announcer) -> None:
        self._files = files
        self._announcer = announcer
        self._handled: dict[LocalRank, float] = {}
        """The `active_at` of the silence that has been dealt with."""
        self._snapshots: list[tuple[LocalRank, dict[str, Any]]] = []
        self._threads: dict[LocalRank, dict[int, BlockedThread]] = {}
        self._recorded_waits: dict[LocalRank, list[KernelWait]] = {}
        self._next_look = self._next_question = 0.0

    def look(self, ranks: list[LocalRank]) -> None:
        while self._snapshots:
            rank, snapshot = self._snapshots.pop(0)
            rank.observe("stacks", **snapshot)
        if time.monotonic() >= self._next_question:
            self._next_question = time.monotonic() + _ASK_KERNEL_EVERY_S
            for rank in ranks:
                with contextlib.suppress(OSError, InputError):
                    self._ask_kernel(rank)
        idle = {
            rank.process.token: rank
            for rank in ranks
            if rank.idle >= _EARLY * rank.process.hang_after
            and self._handled.get(rank) != rank.active_at
        }
        if not idle or time.monotonic() < self._next_look:
            return
        self._next_look = time.monotonic() + max(0.5, ranks[0].process.hang_after / 20)
        attempts = self._files.reading(lambda: self._files.own_attempts(other_hosts=False))
        for attempt in attempts[-1:]:
            run = run_of(attempt)
            for number, process in attempt.ranks.items():
                local = idle.get(process.token)
                handle = self._notice_lone if run.world_size == 1 else self._spy_on
                if local and handle(run, run.ranks[number], local):
                    self._handled[local] = local.active_at

    def _ask_kernel(self, rank: LocalRank) -> None:
        if rank.idle < IDLE_AFTER_S or not rank.pid:
            self._threads.pop(rank, None)
            return
        earlier, threads = self._threads.get(rank, {}), {}
        waits: list[KernelWait] = []
        rows = thread_rows(RecordedProcess.at(rank.path).dump)
        for thread, stack, _ in rows[:_MOST_THREADS]:
            if thread in earlier and earlier[thread].stack == stack:
                threads[thread] = earlier[thread]
                waits += filter(None, [threads[thread].look()])
            else:
                threads[thread] = BlockedThread(rank.pid, thread, stack, _store_ports(rank))
        self._threads[rank] = threads
        # Each note is copied to the shared folder, so a rank that is at work gets none.
        trains = rank.process.get("main_thread", int) or rank.pid
        is_still = any(wait.thread == trains for wait in waits)
        if is_still and any(wait not in self._recorded_waits.get(rank, ()) for wait in waits):
            self._recorded_waits[rank] = waits
            rank.record(KernelWaits(threads=waits))

    def _notice_lone(self, run: Run, rank: Rank, local: LocalRank) -> bool:
        if not local.header.step or local.idle < local.process.hang_after:
            return False
        self._announcer.say(
            f"no step has finished for {duration(local.idle * 1e9)}; the process is at"
        )
        for frame in main_stack(rank)[:_MOST_FRAMES]:
            self._announcer.say(f"  {frame}")
        return True

    def _spy_on(self, run: Run, rank: Rank, local: LocalRank) -> bool:
        """py-spy pauses a rank, so it takes more than silence: the rank must be in question."""
        state = job_state(run)
        if not local.pid or warm_up_in(main_stack(rank)) is WarmUp.IMPORTING:
            return False
        host, helpers = Agent(rank.number), Agent(rank.number, Part.HELPERS)
        may_be_at_work = not any(edge.is_certain for edge in state.edges[host])
        is_awaited = may_be_at_work and bool(state.waiting_for([host]))
        is_alone = bool(run.missing_ranks) or is_left_behind(state, rank)
        is_in_question = is_awaited or (is_alone and may_be_at_work and stands_still(rank))
        if not is_in_question and not state.waiting_for([helpers]):
            return False
        threading.Thread(target=self._snapshot, args=(local, local.pid), daemon=True).start()
        return True

    def _snapshot(self, rank: LocalRank, pid: int) -> None:
        workers = []
        for worker in workers_of(pid)[:_MOST_WORKERS]:
            with contextlib.suppress(PySpyError):
                workers += dump_threads(worker, native=False)[:1]
        # The workers' stacks come at once, while unwinding libtorch can take seconds.
        self._snapshots.append((rank, {"threads": workers}))
        try:
            self._snapshots.append((rank, {"threads": dump_threads(pid, native=True) + workers}))
        except PySpyError as error:
            self._snapshots.append((rank, {"threads": workers, "problem": str(error)}))


def _store_ports(rank: LocalRank) -> set[int]:
    addresses = (rank.process.get(key, str) or "" for key in ("master", "rendezvous"))
    ports = (address.rpartition(":")[2] for address in addresses)
    return {int(port) for port in ports if port.isdecimal()}
