"""Looks at a running job a few times a second, and analyzes it when there is reason to."""

import hashlib
import time
from pathlib import Path

from rankscope.core.dump.reader import run_of
from rankscope.core.finding import Finding
from rankscope.core.process import Fate
from rankscope.core.run import Run
from rankscope.core.text import duration, name_ranks
from rankscope.flight_recorder.analyzers import failures
from rankscope.flight_recorder.waiting.blocking import main_stack, warming_up
from rankscope.flight_recorder.waiting.situation import Situation, hang_after_ns, situation_of
from rankscope.verdict import complete
from rankscope.watch.announcer import Announcer
from rankscope.watch.attempt_files import AttemptFiles
from rankscope.watch.idle_ranks import IdleRanks
from rankscope.watch.lease import Lease
from rankscope.watch.local_ranks import IDLE_AFTER_S, LocalRank, LocalRanks

POLL_S = 0.2
_ANALYZE_EVERY_S = 2.0
_NEWS_TRAVEL_S = 2.5
_COST_SHARE = 0.01  # of one core, while all is well


class Watcher:
    def __init__(self, output: Path, run_id: str | None, announcer: Announcer) -> None:
        self.local = LocalRanks(output, run_id)
        self.files = AttemptFiles(self.local)
        self.announcer = announcer
        self.lease: Lease | None = None
        self._idle = IdleRanks(self.files, announcer)
        self._due = self._analyzed_at = time.monotonic()
        self._cost = 0.0
        self._hanging_since: float | None = None
        self._said: set[object] = set()

    def look(self) -> bool:
        """Whether the job hangs beyond hope, so that it may be aborted."""
        self.local.poll(trouble=bool(self.lease and self.lease.news.get("trouble")))
        ranks = [
            rank
            for rank in self.local.living
            if rank.process.standing or rank.process.rank is not None
        ]
        if not ranks:
            return False
        lease = self._renew_lease(ranks)
        self._idle.look(ranks)
        if not lease.is_ours:
            if verdict := lease.news.get("verdict"):
                self._say_once(
                    verdict, f"the verdict on this job is in {self.local.output / verdict}"
                )
            return bool(lease.news.get("abort"))
        return self._is_due(ranks) and self._analyze(lease)

    def announce_abort(self) -> None:
        """Gives other hosts' watchers time to freeze their evidence before connections break."""
        for rank in self.local.living:
            rank.freeze()
        self.local.poll()
        if self.lease and self.lease.is_ours:
            self.lease.news["abort"] = True
            self.lease.update(0, at_once=True)
        if any(
            len(one.ranks) < (one.world_size or 1)
            for one in self.files.own_attempts(other_hosts=False)[-1:]
        ):
            time.sleep(_NEWS_TRAVEL_S)

    def _renew_lease(self, ranks: list[LocalRank]) -> Lease:
        first = min(ranks, key=lambda rank: (rank.process.rank is None, rank.process.rank))
        if self.lease is None:
            # A job with no master address is taken to be this watcher's alone.
            process = first.process
            job = str(process.get("master", str) or process.world_size or process.token)
            self.lease = Lease(self.local.output, hashlib.sha256(job.encode()).hexdigest()[:8])
        self.lease.update(first.process.rank or 0)
        return self.lease

    def _is_due(self, ranks: list[LocalRank]) -> bool:
        now = time.monotonic()
        # A job that has just fallen silent may be in a deadlock, which is told at once.
        fell_idle = any(self._analyzed_at < rank.active_at + IDLE_AFTER_S <= now for rank in ranks)
        return now >= self._due or (fell_idle and now - self._analyzed_at >= 10 * self._cost)

    def _analyze(self, lease: Lease) -> bool:
        began, cpu = time.monotonic(), time.thread_time()
        attempts = self.files.own_attempts(other_hosts=True)
        if not attempts:
            return False
        run = run_of(attempts[-1])
        situation = situation_of(run)
        running = [rank.number for rank in run if rank.ending.fate in (Fate.RUNNING, Fate.UNKNOWN)]
        longest = situation.longest(running)
        hangs = longest >= hang_after_ns(run)
        # The launcher usually ends a job that has crashed, and then the verdict comes anyway.
        findings = [
            complete(run, one)
            for one in failures.analyze(run)
            if hangs or one.kind in ("mismatch", "deadlock")
        ]
        self._analyzed_at, self._cost = began, time.thread_time() - cpu
        pause = max(_ANALYZE_EVERY_S, self._cost / _COST_SHARE)
        if hangs:
            pause = max(1.0, 10 * self._cost)
        elif longest >= 0:
            pause = min(pause, (hang_after_ns(run) - longest) / 1e9 + 0.1)
        self._due = began + pause
        lease.news["trouble"] = longest >= hang_after_ns(run) / 2
        self._tell(run, findings, lease, hangs=hangs and bool(findings))
        return hangs and bool(findings) and not self._may_yet_arrive(situation, findings)

    def _tell(self, run: Run, findings: list[Finding], lease: Lease, *, hangs: bool) -> None:
        path = None
        if self.announcer.is_new(findings):
            path = self.announcer.during_the_run(run, findings)
            lease.news["verdict"] = path and path.name
            if run.missing_ranks:
                self.announcer.say(
                    f"this host sees only {name_ranks(run.ranks)} of {run.world_size}, and "
                    "blames no other"
                )
        if hangs and self._hanging_since is None:
            self._hanging_since = time.monotonic() - hang_after_ns(run) / 1e9
            self.announcer.run_hook(path or self.announcer.save(run, findings))
        elif not hangs and self._hanging_since is not None:
            if all(rank.ending.fate in (Fate.RUNNING, Fate.UNKNOWN) for rank in run):
                lasted = duration((time.monotonic() - self._hanging_since) * 1e9)
                self.announcer.say(f"the wait ended after about {lasted}, so it was only a pause")
            self._hanging_since = None

    def _may_yet_arrive(self, situation: Situation, findings: list[Finding]) -> bool:
        ranks = situation.run.ranks
        for finding in (one for one in findings if one.kind == "stall"):
            # Where the whole script runs inside an import, the waiting ranks are "importing" too.
            usual = {warming_up(main_stack(ranks[one])) for one in finding.victims[:1]}
            for number in ranks.keys() & {*finding.culprits, *finding.suspects}:
                state = warming_up(main_stack(ranks[number]))
                if state and state not in usual and ranks[number].ending.fate is not Fate.VANISHED:
                    self._say_once(
                        (number, state, finding.step),
                        f"rank {number} is still {state}, so the job goes on",
                    )
                    return True
        return False

    def _say_once(self, key: object, message: str) -> None:
        if key not in self._said:
            self._said.add(key)
            self.announcer.say(message)
