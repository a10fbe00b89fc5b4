"""Looks at a running job a few times a second, and analyzes it when there is reason to."""

import contextlib
import gc
import time
from pathlib import Path
from typing import NamedTuple

from rankscope.core.dump.attempts import Attempt, sort_into_attempts
from rankscope.core.dump.reader import run_of
from rankscope.core.dump.recorded_process import RecordedProcess
from rankscope.core.errors import InputError
from rankscope.core.model.finding import Finding, Kind, as_json
from rankscope.core.model.lasting import Reported
from rankscope.core.model.process import Fate
from rankscope.core.model.run import Run
from rankscope.core.text import duration, name_ranks
from rankscope.verdict import complete
from rankscope.watch.announcer import Announcer
from rankscope.watch.attempt_files import AttemptFiles
from rankscope.watch.clock import REAL_CLOCK, Clock
from rankscope.watch.hangs import Hopes, longest_wait_ns
from rankscope.watch.idle_ranks import IdleRanks
from rankscope.watch.lease import Lease
from rankscope.watch.local_ranks import IDLE_AFTER_S, LocalRank, LocalRanks
from rankscope.watch.monitoring.monitor import Monitor
from rankscope.watch.monitoring.options import Monitoring
from rankscope.watch.request_relay import RequestRelay
from rankscope_flight_recorder.verdict import failures
from rankscope_flight_recorder.verdict.standing.positions import hang_after_ns

POLL_S = 0.2
_ANALYZE_EVERY_S = 2.0
_NEWS_TRAVEL_S = 2.5
_COST_SHARE = 0.01  # of one core, while all is well


class _Examined(NamedTuple):
    run: Run
    findings: list[Finding]
    longest_wait_ns: int
    cost_s: float
    runs: list[str | None]


class Watcher:
    def __init__(
        self,
        output: Path,
        run_id: str | None,
        folder: Path,
        announcer: Announcer,
        clock: Clock = REAL_CLOCK,
        monitoring: Monitoring | None = None,
    ) -> None:
        self._clock = clock
        self.local = LocalRanks(output, run_id, folder, clock)
        self.files = AttemptFiles(self.local)
        self.announcer = announcer
        self.monitor = Monitor(monitoring or Monitoring(), self.local, announcer, clock)
        self.lease: Lease | None = None
        self._idle = IdleRanks(self.files, announcer)
        self._hopes = Hopes(self._say_once)
        self._relay = RequestRelay(output, folder)
        self._due = self._analyzed_at = self._clock.now()
        self._cost = 0.0
        self._hanging_since: float | None = None
        self._said: set[object] = set()
        self._sorted: tuple[list[RecordedProcess], Attempt | None] = [], None
        self._runs: list[str | None] = []
        """The ids of the runs whose ranks the last analysis was of."""

    def look(self, *, at_once: bool = False) -> bool:
        """Whether the job hangs beyond hope, so that it may be aborted."""
        if at_once:
            self._due = self._clock.now()
        try:
            return self._look()
        except Exception as error:  # the next look may well succeed
            self._say_once(type(error), f"could not look at the job: {error!r}")
            return False

    def finish(self) -> bool:
        """Brings the dumps home. Returns whether the last verdict is this watcher's to give."""
        self.monitor.stop_surveys()
        self.local.poll(at_once=True)
        if left := [rank for rank in self.local.all if rank.is_mirrored and not rank.alive]:
            cause = getattr(self.local.mirror_problem, "strerror", "they are damaged")
            kept = all(rank.path.parent == self.local.folder for rank in left)
            self.announcer.say(
                f"could not copy the last of the dumps to {self.local.output}: {cause}"
                + (f". They stay on this host, in {self.local.folder}" if kept else "")
            )
        if self.lease is None:
            return any(not rank.process.rank for rank in self.local.all)
        self.lease.release()
        return self.lease.is_ours

    def _look(self) -> bool:
        has_trouble = bool(self.lease and self.lease.news.get("trouble"))
        self.local.poll(trouble=has_trouble or self._relay.is_answer_awaited)
        self.monitor.poll()
        if problem := self.local.mirror_problem:
            self._say_once(
                problem.errno, f"cannot write to {self.local.output} for now: {problem.strerror}"
            )
        attempt = self._local_attempt()
        if attempt is None:
            return False
        # After `profile` the job may delete the folder, and a renewed lease would get in its way.
        tokens = attempt.tokens
        ranks = [
            rank
            for rank in self.local.living
            if rank.process.token in tokens
            and (rank.process.standing or rank.process.rank is not None)
            and not rank.header.detached_at
        ]
        if not ranks:
            return False
        lease = self._renew_lease(attempt)
        self._idle.look(ranks)
        self._relay.poll()
        if lease.is_ours:
            self.monitor.survey(self._read_run)
            return self._is_due(ranks) and self._analyze(lease)
        if self.local.run_id not in lease.news.get("runs", ()):
            return False
        if verdict := lease.news.get("verdict"):
            self._say_once(verdict, f"the verdict on this job is in {self.local.output / verdict}")
        return bool(lease.news.get("abort"))

    def _local_attempt(self) -> Attempt | None:
        """This host's part of the attempt to watch. It is sorted anew when a process changes."""
        processes = [rank.process for rank in self.local.all]
        if processes != self._sorted[0]:
            self._sorted = processes, self.files.attempt_to_watch(sort_into_attempts(processes))
        return self._sorted[1]

    def announce_abort(self) -> None:
        """Gives other hosts' watchers time to freeze their evidence before connections break."""
        for rank in self.local.living:
            with contextlib.suppress(OSError, InputError):
                rank.freeze()
        self.local.poll()
        if self.lease and self.lease.is_ours:
            self.lease.news.update(abort=True, runs=self._runs)
            self.lease.update(0, at_once=True)
        attempt = self._sorted[1]
        if attempt and len(attempt.ranks) < (attempt.world_size or 1):
            self._clock.sleep(_NEWS_TRAVEL_S)

    def _renew_lease(self, attempt: Attempt) -> Lease:
        lowest_rank = min(attempt.ranks)
        first = attempt.ranks[lowest_rank]
        # Without a place where ranks meet, nothing says that another watcher's job is ours.
        shared = attempt.rendezvous or attempt.master or first.get("launch", str)
        job = shared if shared and not attempt.is_complete else self.local.run_id or first.token
        if self.lease is None or self.lease.job != job:
            if self.lease:
                self.lease.release()
            self.lease = Lease(self.local.output, job, self._clock)
        self.lease.update(lowest_rank)
        return self.lease

    def _is_due(self, ranks: list[LocalRank]) -> bool:
        now = self._clock.now()
        # A job that has just fallen silent may be in a deadlock, which is told at once.
        fell_idle = any(self._analyzed_at < rank.active_at + IDLE_AFTER_S <= now for rank in ranks)
        return now >= self._due or (fell_idle and now - self._analyzed_at >= 10 * self._cost)

    def _analyze(self, lease: Lease) -> bool:
        began = self._clock.now()
        examined = self.files.reading(self._examine)
        if examined is None:
            return False
        run, findings, longest, self._cost, self._runs = examined
        hangs = longest >= hang_after_ns(run)
        self._analyzed_at = began
        # A wait may begin unannounced, as one in `init_process_group` does.
        pause = min(max(_ANALYZE_EVERY_S, self._cost / _COST_SHARE), hang_after_ns(run) / 1e9)
        pause = max(pause, 10 * self._cost)
        if hangs:
            pause = max(1.0, 10 * self._cost)
        elif longest >= 0:
            pause = min(pause, (hang_after_ns(run) - longest) / 1e9 + 0.1)
        self._due = began + pause
        lease.news["trouble"] = longest >= hang_after_ns(run) / 2
        self._tell(run, findings, lease, hangs=hangs and bool(findings))
        self._hopes.tell_of_last_ranks(run)
        # Until they have all called `init_process_group`, hosts may have different leaders.
        if any(rank.ending.stopped_by_us for rank in run):
            return True
        return hangs and bool(findings) and not self._hopes.remain(run, self.local.living)

    def _read_run(self) -> Run | None:
        attempts = self.files.own_attempts(other_hosts=True)
        return run_of(attempts[-1]) if attempts else None

    def _examine(self) -> _Examined | None:
        """It changes nothing, since it is left behind if the output folder stalls."""
        cpu = time.thread_time()
        gc.collect()  # earlier runs are cycles of few objects and large arrays, which would pile up
        attempts = self.files.own_attempts(other_hosts=True)
        if not attempts:
            return None
        run = run_of(attempts[-1])
        longest = longest_wait_ns(run)
        # The launcher usually ends a job that has crashed, and then the verdict comes anyway.
        findings = [
            complete(run, one)
            for one in failures.analyze(run)
            if longest >= hang_after_ns(run) or one.kind in (Kind.MISMATCH, Kind.DEADLOCK)
        ]
        return _Examined(run, findings, longest, time.thread_time() - cpu, list(attempts[-1].runs))

    def _tell(self, run: Run, findings: list[Finding], lease: Lease, *, hangs: bool) -> None:
        # A rank that has yet to arrive may still tell which of the suspects is at fault.
        self.monitor.tell([finding for finding in findings if hangs or finding.culprits])
        path = None
        if self.announcer.is_new(findings):
            path = self.announcer.during_the_run(run, findings)
            self._remember(findings)
            lease.news.update(verdict=path and path.name, runs=self._runs)
            if run.missing_ranks:
                self.announcer.say(
                    f"this host sees only {name_ranks(run.ranks)} of {run.world_size}, and "
                    "blames no other"
                )
        if hangs and self._hanging_since is None:
            self._hanging_since = self._clock.now() - hang_after_ns(run) / 1e9
            self.announcer.run_hook(path or self.announcer.save(run, findings))
        elif not hangs and self._hanging_since is not None:
            if all(rank.ending.fate in (Fate.RUNNING, Fate.UNKNOWN) for rank in run):
                lasted = duration((self._clock.now() - self._hanging_since) * 1e9)
                self.announcer.say(f"the wait ended after about {lasted}, so it was only a pause")
            self._hanging_since = None

    def _remember(self, findings: list[Finding]) -> None:
        """A job may go on after a mismatch, until its rings hold no trace of it."""
        attempt = self._sorted[1]
        tokens = attempt.tokens if attempt else set()
        keepers = [rank for rank in self.local.living if rank.process.token in tokens]
        for finding in findings:
            if keepers and finding.kind is Kind.MISMATCH:
                with contextlib.suppress(OSError, InputError):
                    keepers[0].record(Reported(finding=as_json(finding)))

    def _say_once(self, key: object, message: str) -> None:
        if key not in self._said:
            self._said.add(key)
            self.announcer.say(message)
