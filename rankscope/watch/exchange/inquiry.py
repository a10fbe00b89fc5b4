"""The leader's part: it reads the digests, and asks for excerpts when they show trouble."""

import contextlib
import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field

from rankscope.core.dump.attempts import Attempt
from rankscope.core.dump.excerpts import Excerpt
from rankscope.core.errors import InputError
from rankscope.core.model.lookalikes import Lookalikes
from rankscope.core.model.run import Run
from rankscope.watch.clock import Clock
from rankscope.watch.exchange import messages
from rankscope.watch.exchange.call_sums import conflicts_among
from rankscope.watch.exchange.hosts import Hosts
from rankscope.watch.exchange.link import Link
from rankscope.watch.exchange.messages import Evidence, digest_key, evidence_key
from rankscope.watch.exchange.store import Store
from rankscope.watch.lease import Request
from rankscope_flight_recorder.witnesses.choice import Census

MOST_WITNESSES = 128
"""In a job of up to so many ranks, all are."""

_ALL_WAIT_FOR_S = 1.25
_UNEVEN_WAITING = 0.05
_LEAST_WAITERS = 16
_PATIENCE_S = 4.0
_AFTER_A_FAILED_LOOK_S = 10.0
_LONGEST_PAUSE_S = 600.0


@dataclass
class Testimony:
    """Excerpts of some ranks, and what the digests say of the rest."""

    ranks: list[int]
    whole_rings: bool = False
    lookalikes: Callable[[Run], Lookalikes] | None = None
    is_for_survey: bool = False
    excerpts: dict[int, Excerpt] = field(default_factory=dict)
    lacks_ranks: bool = False
    accounted_for: set[str] = field(default_factory=set)
    """The names of the dumps of the hosts that have answered, or were not asked."""


class Inquiry:
    def __init__(self, link: Link, clock: Clock) -> None:
        self.ended: dict[int, Excerpt] = {}
        """Of failed ranks on other hosts, which may be gone by now."""
        self.suspects_a_straggler = False
        self._hosts = Hosts()
        self._link = link
        self._clock = clock
        self._read_at = self._asked_at = self._looked_for_hang_at = -math.inf
        self._open: Testimony | None = None
        self._awaited: set[int] = set()
        self._silent: set[int] = set()
        self._silent_at_last_look: set[int] = set()
        self._next_look = 0.0
        self._is_look_needed = self._stood_still = False
        self._standstills, self._surveys = _Backoff(5.0), _Backoff(6.0)
        self._conflicts = _Backoff(1.0)
        self._voices_heard: dict[int, int] = {}
        """For each group with a conflict, how many ranks had a say when it was looked into."""

    def poll(self, attempt: Attempt, hang_after: float, *, may_survey: bool) -> Testimony | None:
        """What was asked for, once it has come or will not. Raises OSError."""
        now, news = self._clock.now(), self._link.lease.news
        if news.request is None:  # another watcher has led in between, so no answer will come
            self._open = None
        is_news = self.are_digests_due()
        if is_news:
            self.read_digests(attempt.published_id)
            self._silent = self._hosts.silent_ranks(hang_after)
            self._silent_at_last_look &= self._silent
        if self._open:
            return self._collect(self._open) if is_news else None
        has_long_wait = self._hosts.longest_wait_s(now) >= hang_after / 2
        news.trouble = has_long_wait or self._is_look_needed
        if self._is_look_due(hang_after):
            self._ask(self._witnesses(), attempt)
        elif is_news and (testimony := self._for_other_signs(may_survey=may_survey)):
            self._ask(testimony, attempt)
        return None

    def are_digests_due(self) -> bool:
        period = self._link.period_s(trouble=self._link.lease.news.trouble)
        return self._clock.now() - self._read_at >= period / (2 if self._open else 1)

    def read_digests(self, attempt_id: str | None) -> None:
        contents = self._link.ask(_digests_in)
        self._read_at = self._clock.now()
        silent_after = _PATIENCE_S + 3 * self._link.period_s(trouble=False)
        self._hosts.update(contents, attempt_id, self._read_at, silent_after)
        left_behind = self._hosts.left_behind
        self.ended = {rank: self.ended[rank] for rank in self.ended.keys() & left_behind}
        self.ended |= self._fetch(left_behind - self.ended.keys())

    def look_again_in(self, seconds: float, *, is_needed: bool) -> None:
        """No sooner, and unless it `is_needed` only if the digests still show a long wait."""
        self._next_look, self._is_look_needed = self._clock.now() + seconds, is_needed

    def _has_moved_on(self) -> bool:
        """Whether ranks stood still at the last look, and all have been active since."""
        since_look = self._clock.now() - self._looked_for_hang_at
        return self._stood_still and self._hosts.longest_idle_s() < since_look

    def _is_look_due(self, hang_after: float) -> bool:
        now = self._clock.now()
        if self._is_look_needed and self._has_moved_on():
            return True
        if now < self._next_look:
            return False
        # Some waits show only beside the dumps of the peers, so each long silence gets one look.
        is_silence_new = self._silent != self._silent_at_last_look
        has_overdue_wait = self._hosts.longest_wait_s(now) >= hang_after
        return self._is_look_needed or is_silence_new or has_overdue_wait

    def _witnesses(self) -> Testimony:
        self._looked_for_hang_at, self._silent_at_last_look = self._clock.now(), set(self._silent)
        self._stood_still = self._hosts.longest_idle_s() >= _ALL_WAIT_FOR_S
        self._next_look = self._looked_for_hang_at + _AFTER_A_FAILED_LOOK_S
        if self._link.world_size <= MOST_WITNESSES:
            return Testimony(sorted(self._hosts.ranks))
        census = Census(self._hosts.places())
        return Testimony(census.witnesses(MOST_WITNESSES), lookalikes=census.lookalikes)

    def _for_other_signs(self, *, may_survey: bool) -> Testimony | None:
        now, hosts = self._clock.now(), self._hosts
        everyone = sorted(hosts.ranks) if self._link.world_size <= MOST_WITNESSES else None
        # A deadlock or a mismatch is told at once. Then nobody works, as somebody does in a pause.
        if hosts.do_all_wait(_ALL_WAIT_FOR_S) and self._standstills.allows(now):
            return self._witnesses()
        sums = (each for digest in hosts.digests for each in digest.sums)
        for group, conflict in conflicts_among(sums).items():
            # Hosts report at different moments, and the first few may not decide the vote.
            if conflict.voices > self._voices_heard.get(group, 0) and self._conflicts.allows(now):
                self._voices_heard[group] = conflict.voices
                ranks = everyone or conflict.witnesses(MOST_WITNESSES)
                return Testimony(ranks, whole_rings=True, lookalikes=conflict.lookalikes)
        shares = hosts.waiting_shares()
        spread = max(shares.values(), default=0) - min(shares.values(), default=0)
        self.suspects_a_straggler = spread >= _UNEVEN_WAITING
        if self.suspects_a_straggler and may_survey and self._surveys.allows(now):
            ranks = everyone or _late_and_typical(shares)
            return Testimony(ranks, whole_rings=True, is_for_survey=True)
        return None

    def _ask(self, testimony: Testimony, attempt: Attempt) -> None:
        self._open, self._awaited = testimony, set(testimony.ranks).difference(attempt.ranks)
        self._asked_at = self._clock.now()
        number = int.from_bytes(os.urandom(6), "little")
        request = Request(number, sorted(self._awaited), testimony.whole_rings)
        self._link.lease.news.request = request
        self._link.lease.publish()

    def _collect(self, testimony: Testimony) -> Testimony | None:
        request, host_of = self._link.lease.news.request, self._hosts.host_of
        answered = {
            rank
            for rank in self._awaited & host_of.keys()
            if request and host_of[rank].answered == request.number
        }
        testimony.excerpts |= self._fetch(answered)
        self._awaited -= answered
        patience = _PATIENCE_S + self._link.period_s(trouble=False)
        if self._awaited & host_of.keys() and self._clock.now() - self._asked_at < patience:
            return None
        self._open = self._link.lease.news.request = None
        testimony.excerpts = self.ended | testimony.excerpts
        lacking = set(request.ranks if request else ()) - testimony.excerpts.keys()
        if lacking and testimony.whole_rings and not testimony.is_for_survey:
            self._voices_heard.clear()
        testimony.lacks_ranks = bool(lacking) or len(host_of) < self._link.world_size
        testimony.accounted_for = {
            name
            for digest in self._hosts.digests
            if lacking.isdisjoint(rank.rank for rank in digest.ranks)
            for name in digest.dumps
        }
        return testimony

    def _fetch(self, ranks: set[int]) -> dict[int, Excerpt]:
        numbers, excerpts = sorted(ranks)[:MOST_WITNESSES], {}
        keys = list(map(evidence_key, numbers))
        contents = self._link.ask(lambda store: list(store.read_each(keys))) if keys else []
        for number, content in zip(numbers, contents, strict=True):
            if evidence := messages.unpack(content, Evidence):
                with contextlib.suppress(InputError):
                    name = f"the excerpt of rank {number}"
                    excerpts[number] = Excerpt(evidence.excerpt, name, evidence.is_alive)
        return excerpts


def _digests_in(store: Store) -> dict[str, bytes]:
    listed, length = store.read(messages.HOSTS_KEY).decode(errors="replace"), messages.NAME_LENGTH
    names = sorted({listed[at : at + length] for at in range(0, len(listed), length)})
    return dict(zip(names, store.read_each(list(map(digest_key, names))), strict=True))


def _late_and_typical(shares: dict[int, float]) -> list[int]:
    """A straggler is the rank that waits least."""
    by_waiting = sorted(shares, key=shares.__getitem__)
    every = max(1, len(by_waiting) // (3 * _LEAST_WAITERS))
    return sorted({*by_waiting[:_LEAST_WAITERS], *by_waiting[::every]})


class _Backoff:
    """For a sign that is normal in some jobs. While it recurs, it is followed up ever less."""

    def __init__(self, first_pause_s: float) -> None:
        self._first_pause_s = self._pause_s = first_pause_s
        self._due = -math.inf

    def allows(self, now: float) -> bool:
        if now < self._due:
            return False
        has_recurred = now - self._due < _LONGEST_PAUSE_S
        self._pause_s = 2 * self._pause_s if has_recurred else self._first_pause_s
        self._pause_s = min(self._pause_s, _LONGEST_PAUSE_S)
        self._due = now + self._pause_s
        return True
