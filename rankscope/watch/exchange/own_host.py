"""What a watcher tells the leader of the ranks on its own host."""

import contextlib
import math
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from rankscope.core.dump.attempts import Attempt, sort_into_attempts
from rankscope.core.dump.excerpts import excerpt_of
from rankscope.core.dump.reader import run_of
from rankscope.core.dump.recorded_process import RecordedProcess
from rankscope.core.errors import InputError
from rankscope.core.model.collectives import OPEN_STATES
from rankscope.core.model.run import Rank
from rankscope.watch.attempt_files import open_all
from rankscope.watch.clock import Clock
from rankscope.watch.exchange.call_sums import call_sums
from rankscope.watch.exchange.messages import CallSum, Evidence, HostDigest, RankDigest
from rankscope.watch.local_ranks import IDLE_AFTER_S, LocalRank, LocalRanks
from rankscope.watch.monitoring.pace import pace_of
from rankscope_flight_recorder.verdict.job_state import job_state
from rankscope_flight_recorder.witnesses.places import Place, place_of

_CALLS_OF_CONTEXT = 1024
_CALM_SHARE, _TROUBLE_SHARE = 0.003, 0.1  # of one core, for each kind of reading
_SUMS_EVERY_S = 2.0
_PACE_EVERY_S = 5.0


class _Standstill(NamedTuple):
    place: Place
    waiting_since: float | None
    calls_needed: int
    """How many of its newest calls reach back to well before the oldest open one."""


class OwnHost:
    def __init__(self, local: LocalRanks, clock: Clock, *, measures_waiting: bool) -> None:
        self._local = local
        self._clock = clock
        self._measures_waiting = measures_waiting
        self._attempt_id: str | None = None
        self._ranks: dict[int, LocalRank] = {}
        self._standstills: dict[int, _Standstill] = {}
        self._sums: list[CallSum] = []
        self._shares: dict[int, float] = {}
        self._placed_at = -math.inf
        self._placed, self._checked, self._summed, self._paced = (_Budget(clock) for _ in range(4))

    def follow(self, attempt: Attempt) -> None:
        by_token = {rank.process.token: rank for rank in self._local.all}
        self._attempt_id = attempt.published_id
        ranks = {number: by_token[attempt.ranks[number].token] for number in sorted(attempt.ranks)}
        if ranks != self._ranks:
            self._ranks, self._standstills, self._sums, self._shares = ranks, {}, [], {}

    @property
    def is_in_trouble(self) -> bool:
        """After that it is the leader's to say: a job may well be silent for an hour."""
        ranks = [rank for rank in self._ranks.values() if rank.alive]
        return any(0.5 <= rank.idle / rank.process.hang_after < 2 for rank in ranks)

    @property
    def has_failed(self) -> bool:
        return any(not rank.alive and rank.process.has_failed() for rank in self._ranks.values())

    def digest(self, *, trouble: bool) -> HostDigest:
        with contextlib.suppress(InputError):  # a dump is being moved
            self._update(trouble=trouble or self.is_in_trouble)
        return HostDigest(
            self._attempt_id,
            [self._digest_of(number, rank, trouble) for number, rank in self._ranks.items()],
            self._sums,
            [rank.name for rank in self._local.all],
        )

    def evidence(
        self, ranks: Iterable[int], *, whole_rings: bool
    ) -> Iterator[tuple[int, Evidence]]:
        """Of those that run here."""
        for number in self._ranks.keys() & ranks:
            rank, standstill = self._ranks[number], self._standstills.get(number)
            calls = None if whole_rings or not standstill else standstill.calls_needed
            with contextlib.suppress(InputError):
                dump = RecordedProcess.at(rank.path).dump
                yield number, Evidence(rank.alive, excerpt_of(dump, calls))

    def _update(self, *, trouble: bool) -> None:
        is_still = any(rank.idle >= IDLE_AFTER_S for rank in self._ranks.values())
        share = _TROUBLE_SHARE if trouble else _CALM_SHARE
        has_moved = any(rank.active_at > self._placed_at for rank in self._ranks.values())
        budget, pause_s = self._placed, 1.0 if has_moved else 4.0
        if not (trouble or is_still):  # one thread may hang while another keeps its rank active
            budget = self._checked
            pause_s = min(rank.process.hang_after for rank in self._ranks.values()) / 4
        if budget.allows(pause_s, share):
            with budget.spending():
                began = self._clock.now()
                self._standstills, self._placed_at = dict(self._find_places()), began
        if self._summed.allows(_SUMS_EVERY_S, _CALM_SHARE):
            with self._summed.spending():
                self._sums = call_sums(self._ranks)
        if self._measures_waiting and self._paced.allows(_PACE_EVERY_S, _CALM_SHARE):
            with self._paced.spending():
                paces = {number: pace_of(rank.path) for number, rank in self._ranks.items()}
                self._shares = {
                    number: pace.waiting / pace.step
                    for number, pace in paces.items()
                    if pace and pace.waiting is not None
                }

    def _find_places(self) -> Iterator[tuple[int, _Standstill]]:
        tokens = {rank.process.token for rank in self._ranks.values()}
        attempts = sort_into_attempts(open_all(rank.path for rank in self._local.all))
        for attempt in [attempt for attempt in attempts if attempt.tokens & tokens][-1:]:
            run, now = run_of(attempt), self._clock.now()
            for rank in run:
                waited_ns = job_state(run).longest_wait([rank.number])
                since = now - waited_ns / 1e9 if waited_ns >= 0 else None
                yield rank.number, _Standstill(place_of(run, rank), since, _calls_needed(rank))

    def _digest_of(self, number: int, rank: LocalRank, trouble: bool) -> RankDigest:
        has_ended = not rank.alive or bool(rank.header.detached_at)
        digest = RankDigest(number, rank.idle, has_ended=has_ended)
        digest.has_failed = not rank.alive and rank.process.has_failed()
        digest.waiting_share = self._shares.get(number)
        standstill = self._standstills.get(number)
        is_current = rank.active_at <= self._placed_at
        if standstill and (is_current or trouble):
            digest.place = standstill.place
        if standstill and standstill.waiting_since is not None and not has_ended:
            seen_for_s = self._placed_at - standstill.waiting_since
            if is_current:
                digest.waited_s = self._clock.now() - standstill.waiting_since
            elif seen_for_s >= rank.process.hang_after / 2:  # it may be over. A look will tell.
                digest.waited_s = seen_for_s
        return digest


def _calls_needed(rank: Rank) -> int:
    open_rows = np.flatnonzero(np.isin(rank.collectives["state"], OPEN_STATES))
    since_oldest = len(rank.collectives) - int(open_rows[0]) if len(open_rows) else 0
    return since_oldest + _CALLS_OF_CONTEXT


class _Budget:
    """Spaces work out, so that it takes a share of one core."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._spent_at = -math.inf
        self._cost_s = 0.0

    def allows(self, least_pause_s: float, share: float) -> bool:
        return self._clock.now() - self._spent_at >= max(least_pause_s, self._cost_s / share)

    @contextlib.contextmanager
    def spending(self) -> Iterator[None]:
        self._spent_at, began = self._clock.now(), time.thread_time()
        yield
        self._cost_s = time.thread_time() - began
