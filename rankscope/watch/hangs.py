"""Whether a running job hangs, and whether it is beyond hope."""

import contextlib
import time
from collections.abc import Callable, Sequence

import psutil

from rankscope.core.model.process import Fate
from rankscope.core.model.run import Rank, Run
from rankscope.watch.local_ranks import LocalRank
from rankscope_flight_recorder.notes import StacksRefused
from rankscope_flight_recorder.verdict import last_rank
from rankscope_flight_recorder.verdict.failures import roots_of
from rankscope_flight_recorder.verdict.job_state import job_state
from rankscope_flight_recorder.verdict.stalls import Stall
from rankscope_flight_recorder.verdict.standing.activity import WarmUp, main_stack, warm_up_in
from rankscope_flight_recorder.verdict.standing.agents import Part
from rankscope_flight_recorder.verdict.standing.positions import hang_after_ns
from rankscope_flight_recorder.verdict.standing.waits import WaitKind

_COMPILER_SHARE = 0.05  # of one core; the sampler and a loop that polls a lock stay far below it
_QUIET_COMPILER_S = 5.0
_PATIENCE_WITH_DEVICES = 3


def longest_wait_ns(run: Run) -> int:
    """Of the ranks that still run."""
    living = (rank.number for rank in run if rank.ending.fate in (Fate.RUNNING, Fate.UNKNOWN))
    return job_state(run).longest_wait(living)


class Hopes:
    """Reasons to let a job go on although it has waited too long."""

    def __init__(self, say_once: Callable[[object, str], None]) -> None:
        self._say_once = say_once
        self._cpu_times: dict[int, tuple[float, float]] = {}
        """For a compiling rank's pid: when it last worked, and its CPU time then."""

    def remain(self, run: Run, local: Sequence[LocalRank]) -> bool:
        state = job_state(run)
        waits = [wait for waits in state.waits.values() for wait in waits]
        stalls = [root for root in roots_of(run) if isinstance(root, Stall)]
        # A device reaches no mark within a long queue of kernels, though it works.
        parts = {agent.part for stall in stalls for agent in stall.agents}
        if parts == {Part.DEVICE} or all(wait.kind is WaitKind.DEVICE for wait in waits):
            limit = _PATIENCE_WITH_DEVICES * hang_after_ns(run)
            return run.world_size == 1 or longest_wait_ns(run) < limit
        for stall in stalls:
            # Where the whole script runs inside an import, the waiting ranks are "importing" too.
            waiting = sorted(state.waiting_for(stall.agents))
            usual = {warm_up_in(main_stack(run.ranks[number])) for number in waiting[:1]}
            for rank in (run.ranks[agent.rank] for agent in stall.agents):
                warm_up = warm_up_in(main_stack(rank))
                if warm_up is None or warm_up in usual or rank.ending.has_failed:
                    continue
                if warm_up is WarmUp.IMPORTING or self._compiles(run, rank.number, local):
                    message = f"rank {rank.number} is still {warm_up.value}, so the job goes on"
                    self._say_once((rank.number, warm_up, rank.process.step), message)
                    return True
        return False

    def tell_of_last_ranks(self, run: Run) -> None:
        """Nobody waits for a rank that hangs after its peers have finished, so no verdict comes."""
        for finding in last_rank.analyze(run):
            (number,) = finding.locations[0].ranks
            if _has_been_spied_on(run.ranks[number]):
                lines = (finding.summary, *finding.evidence, finding.advice)
                for at, line in enumerate(lines):
                    self._say_once((number, finding.locations, at), line)

    def _compiles(self, run: Run, number: int, local: Sequence[LocalRank]) -> bool:
        """A rank may wait for a neighbour's build, or at a lock that a killed job left."""
        process = run.ranks[number].process
        ours = {rank.pid for rank in local if rank.process.get("host", str) == process.host}
        if process.pid not in ours:
            wait = (main := run.ranks[number].main_thread) and main.kernel_wait
            return not (wait and wait.is_idle)
        compiling = [
            rank.process.pid
            for rank in run
            if rank.process.pid in ours and warm_up_in(main_stack(rank)) is WarmUp.COMPILING
        ]
        have_worked = [self._has_worked(pid) for pid in compiling if pid]  # each keeps its count
        return any(have_worked)

    def _has_worked(self, pid: int) -> bool:
        now, used = time.monotonic(), _cpu_seconds_of_tree(pid)
        since, used_then = self._cpu_times.setdefault(pid, (now, used))
        # The total falls when a compiler ends before its parent has collected its time.
        if abs(used - used_then) >= _COMPILER_SHARE * max(now - since, 1):
            self._cpu_times[pid] = now, used
            return True
        return now - since < _QUIET_COMPILER_S


def _has_been_spied_on(rank: Rank) -> bool:
    is_unwound = any(frame.native for frame in main_stack(rank))
    return is_unwound or bool(rank.notes_of(StacksRefused))


def _cpu_seconds_of_tree(pid: int) -> float:
    total = 0.0
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in (root, *root.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                total += sum(process.cpu_times()[:4])
    return total
