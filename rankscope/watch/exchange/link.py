"""One watcher's connection to the job's store: it reports its host, and answers the leader."""

import contextlib
import math
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol, TypeVar

from rankscope.core.capture.stalls import Stalled, unless_stalled
from rankscope.watch.clock import Clock
from rankscope.watch.exchange import messages
from rankscope.watch.exchange.messages import Evidence, HostDigest, digest_key, evidence_key
from rankscope.watch.exchange.store import MOST_BYTES, Store
from rankscope.watch.lease import Lease

T = TypeVar("T")

_PROTOCOL = 1
_LEADER_KEY = "leader"
_GONE_AFTER_S = 10.0
_HOSTS_THAT_LEAVE_EVIDENCE = 4  # when thousands fail, the first show why, and the store stays small
_CALM_REPORTS_PER_S, _ALERT_REPORTS_PER_S = 200, 1000  # of all hosts together


class Host(Protocol):
    @property
    def is_in_trouble(self) -> bool: ...

    def digest(self, *, trouble: bool) -> HostDigest: ...

    def evidence(
        self, ranks: Iterable[int], *, whole_rings: bool
    ) -> Iterator[tuple[int, Evidence]]: ...


class Link:
    def __init__(self, address: str, world_size: int, host: Host, clock: Clock) -> None:
        self.address = address
        self.world_size = world_size
        self.lease = Lease(_LeaderKey(self), clock)
        self.is_silent = False
        """The connection is open, but the store has stopped answering."""
        self.has_told_of_failure = False
        self._host = host
        self._clock = clock
        self._name = os.urandom(messages.NAME_LENGTH // 2).hex()
        self._store: Store | None = None
        self._ranks_here = 1
        self._reported_at = self._answered_at = -math.inf
        self._beat = self._request_answered = 0
        self._lent: list[int] = []
        self._left_behind: list[int] = []

    @property
    def is_up(self) -> bool:
        return self._store is not None and not self.is_silent

    def period_s(self, *, trouble: bool) -> float:
        """Between a host's reports. It grows with the job, so that the store's load does not."""
        hosts = self.world_size / self._ranks_here
        if trouble:
            return max(0.4, hosts / _ALERT_REPORTS_PER_S)
        return max(1.0, hosts / _CALM_REPORTS_PER_S)

    def poll(self, lowest_rank: int | None, *, at_once: bool = False) -> None:
        """`lowest_rank` is None if no rank runs here, and then this host does not lead."""
        now, trouble = self._clock.now(), self.lease.news.trouble
        period = self.period_s(trouble=trouble or self._host.is_in_trouble)
        if at_once or now - self._reported_at >= period:
            self._reported_at = now
            try:
                self._report(lowest_rank)
            except Stalled:
                silence = self._clock.now() - self._answered_at
                self.is_silent = self._store is not None and silence >= _GONE_AFTER_S + period
            except OSError:
                self._close()
        elif self.is_up and self.lease.is_ours and lowest_rank is not None:
            self.lease.update(lowest_rank)

    def ask(self, work: Callable[[Store], T]) -> T:
        """Raises OSError. A store that stalls keeps the work, and fails later calls at once."""
        return unless_stalled(self, lambda: work(self._store or self._connect()))

    def leave(self) -> None:
        if self.is_up:
            self.lease.release()
            with contextlib.suppress(OSError):
                self.ask(lambda store: store.write(self._take_excerpts_back()))
                self.ask(lambda store: store.read(_LEADER_KEY))  # the store has then done it
        self._close()

    def _close(self) -> None:
        store, self._store = self._store, None
        if store:
            store.close()

    def _connect(self) -> Store:
        store = Store(self.address, f"rankscope/watch{_PROTOCOL}/{self.world_size}")
        try:
            store.read(_LEADER_KEY)  # so that nothing is written to what is no store
            store.append(messages.HOSTS_KEY, self._name.encode())
        except OSError:
            store.close()
            raise
        self._store, self._answered_at = store, self._clock.now()
        return store

    def _report(self, lowest_rank: int | None) -> None:
        content = self.ask(lambda store: store.read(_LEADER_KEY))
        self._answered_at, self.is_silent = self._clock.now(), False
        self.lease.consider(content, lowest_rank)
        digest = self._host.digest(trouble=self.lease.news.trouble)
        self._ranks_here = max(1, len(digest.ranks))
        values = {}
        if not self.lease.is_ours:
            values = self._answer() | self._evidence_of_failure(digest)
        self._beat += 1
        digest.beat, digest.answered = self._beat, self._request_answered
        digest.left_behind = self._left_behind
        values[digest_key(self._name)] = messages.pack(digest)  # last, as it points to the rest
        self.ask(lambda store: store.write(values))

    def _answer(self) -> dict[str, bytes]:
        """Excerpts stay in the store only for as long as the leader asks for them."""
        request = self.lease.news.request
        if request and request.number == self._request_answered:
            return {}
        values = self._take_excerpts_back()
        if request:
            self._request_answered = request.number
            excerpts = self._packed(request.ranks, whole_rings=request.whole_rings)
            self._lent = list(excerpts)
            values |= {evidence_key(rank): excerpt for rank, excerpt in excerpts.items()}
        return values

    def _take_excerpts_back(self) -> dict[str, bytes]:
        lent, self._lent = self._lent, []
        return {evidence_key(rank): b"" for rank in lent if rank not in self._left_behind}

    def _evidence_of_failure(self, digest: HostDigest) -> dict[str, bytes]:
        """This host may be gone before the leader can ask."""
        failed = [rank.rank for rank in digest.ranks if rank.has_failed]
        if not failed:  # after a restart, what was left behind is taken back too
            self._lent += self._left_behind
            self.has_told_of_failure, self._left_behind = False, []
        if not failed or self.has_told_of_failure:
            return {}
        self.has_told_of_failure = True
        nth = self.ask(lambda store: store.count_up(f"failures/{digest.attempt}"))
        if nth > _HOSTS_THAT_LEAVE_EVIDENCE:
            return {}
        excerpts = self._packed(failed, whole_rings=False)
        self._left_behind = list(excerpts)
        return {evidence_key(rank): excerpt for rank, excerpt in excerpts.items()}

    def _packed(self, ranks: Iterable[int], *, whole_rings: bool) -> dict[int, bytes]:
        excerpts = self._host.evidence(ranks, whole_rings=whole_rings)
        packed = {rank: messages.pack(evidence) for rank, evidence in excerpts}
        too_large = [rank for rank, content in packed.items() if len(content) > MOST_BYTES]
        if too_large and whole_rings:
            packed |= self._packed(too_large, whole_rings=False)
        return {rank: content for rank, content in packed.items() if len(content) <= MOST_BYTES}


class _LeaderKey:
    def __init__(self, link: Link) -> None:
        self._link = link

    def read(self) -> bytes:
        return self._link.ask(lambda store: store.read(_LEADER_KEY))

    def write(self, content: bytes) -> None:
        self._link.ask(lambda store: store.write({_LEADER_KEY: content}))

    def remove(self) -> None:
        self.write(b"")
