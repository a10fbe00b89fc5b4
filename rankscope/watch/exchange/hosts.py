"""The newest digest of every host, as the leader has read them."""

from dataclasses import dataclass

from rankscope.watch.exchange.messages import HostDigest, RankDigest, unpack
from rankscope_flight_recorder.witnesses.places import Place


@dataclass
class _Heard:
    content: bytes
    digest: HostDigest
    at: float


class Hosts:
    def __init__(self) -> None:
        self._heard: dict[str, _Heard] = {}
        self.digests: list[HostDigest] = []
        """Of the hosts that still report, and belong to this attempt."""
        self.ranks: dict[int, RankDigest] = {}
        self.host_of: dict[int, HostDigest] = {}
        self.left_behind: set[int] = set()
        """Ranks whose excerpts wait in the store, though their hosts may be gone."""
        self._wait_began_at: float | None = None

    def update(
        self, contents: dict[str, bytes], attempt: str | None, now: float, silent_after_s: float
    ) -> None:
        for name, content in contents.items():
            is_new = name not in self._heard or self._heard[name].content != content
            if is_new and (digest := unpack(content, HostDigest)):
                self._heard[name] = _Heard(content, digest, now)
        ours = self._of_attempt(attempt)
        self.left_behind = {rank for heard in ours for rank in heard.digest.left_behind}
        recent = [heard for heard in ours if now - heard.at < silent_after_s]
        self.digests = [heard.digest for heard in recent]
        self.ranks = {rank.rank: rank for digest in self.digests for rank in digest.ranks}
        self.host_of = {rank.rank: digest for digest in self.digests for rank in digest.ranks}
        self._wait_began_at = min(
            (
                heard.at - rank.waited_s
                for heard in recent
                for rank in heard.digest.ranks
                if rank.waited_s is not None
            ),
            default=None,
        )

    def _of_attempt(self, attempt: str | None) -> list[_Heard]:
        """Oldest first. A host that has yet to learn its attempt displaces no proven rank."""
        everyone = sorted(self._heard.values(), key=lambda heard: heard.at)
        if attempt is None:
            return everyone
        proven = [heard for heard in everyone if heard.digest.attempt == attempt]
        taken = {rank.rank for heard in proven for rank in heard.digest.ranks}
        unproven = [
            heard
            for heard in everyone
            if heard.digest.attempt is None
            and taken.isdisjoint(rank.rank for rank in heard.digest.ranks)
        ]
        return unproven + proven

    def longest_wait_s(self, now: float) -> float:
        return 0.0 if self._wait_began_at is None else now - self._wait_began_at

    def longest_idle_s(self) -> float:
        return max((rank.idle_s for rank in self.ranks.values() if not rank.has_ended), default=0)

    def silent_ranks(self, for_s: float) -> set[int]:
        """Those that have been idle for so long, and if there are any, those that have ended."""
        ended = {number for number, rank in self.ranks.items() if rank.has_ended}
        idle = {number for number, rank in self.ranks.items() if rank.idle_s >= for_s} - ended
        return idle | ended if idle else set()

    def do_all_wait(self, least_s: float) -> bool:
        living = [rank for rank in self.ranks.values() if not rank.has_ended]
        return bool(living) and all((rank.waited_s or 0.0) >= least_s for rank in living)

    def places(self) -> dict[int, Place]:
        return {number: rank.place for number, rank in self.ranks.items() if rank.place}

    def waiting_shares(self) -> dict[int, float]:
        return {
            number: rank.waiting_share
            for number, rank in self.ranks.items()
            if rank.waiting_share is not None
        }
