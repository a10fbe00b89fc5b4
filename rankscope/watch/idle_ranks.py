"""What a watcher does about its own ranks that stand still, before there is a verdict."""

import contextlib
import threading
import time
from typing import Any

from rankscope.core.dump.reader import run_of
from rankscope.core.model.run import Rank, Run
from rankscope.core.text import duration
from rankscope.watch.announcer import Announcer
from rankscope.watch.attempt_files import AttemptFiles
from rankscope.watch.local_ranks import LocalRank
from rankscope.watch.workers import workers_of
from rankscope_flight_recorder.readers.py_spy import PySpyError, dump_threads
from rankscope_flight_recorder.verdict.waiting.blocking import main_stack, warming_up
from rankscope_flight_recorder.verdict.waiting.situation import situation_of

_EARLY = 0.6  # of hang-after, so that py-spy has answered when the verdict is due
_MOST_WORKERS = 16
_MOST_FRAMES = 12


class IdleRanks:
    def __init__(self, files: AttemptFiles, announcer: Announcer) -> None:
        self._files = files
        self._announcer = announcer
        self._handled: dict[LocalRank, float] = {}
        """The `active_at` of the silence that has been dealt with."""
        self._snapshots: list[tuple[LocalRank, dict[str, Any]]] = []
        self._next_look = 0.0

    def look(self, ranks: list[LocalRank]) -> None:
        while self._snapshots:
            rank, snapshot = self._snapshots.pop(0)
            rank.observe("stacks", **snapshot)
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
        situation, main = situation_of(run), rank.main_thread
        if not local.pid or rank.number in situation.waits or warming_up(main_stack(rank)):
            return False
        # py-spy pauses a rank, and silence alone is no reason: it may be replaying a CUDA graph.
        stands_still = main is not None and rank.process.last_seen - main.since > 10**9
        if not situation.graph.waiting_for([rank.number]) and not (
            run.missing_ranks and stands_still
        ):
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
