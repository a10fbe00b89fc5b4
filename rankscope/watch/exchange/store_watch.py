"""Watches a job of several hosts through its store, as the leader or as one of the others."""

import contextlib

from rankscope.core.dump.attempts import Attempt
from rankscope.core.dump.excerpts import Excerpt
from rankscope.core.dump.reader import run_of
from rankscope.core.model.run import Run
from rankscope.watch.attempt_files import AttemptFiles
from rankscope.watch.clock import Clock
from rankscope.watch.exchange.inquiry import Inquiry, Testimony
from rankscope.watch.exchange.link import Link
from rankscope.watch.exchange.own_host import OwnHost
from rankscope.watch.judge import Examined, Judge, examine
from rankscope.watch.lease import News
from rankscope.watch.local_ranks import LocalRank, LocalRanks
from rankscope.watch.monitoring.monitor import Monitor

_LONGEST_PAUSE_S = 60.0


def store_address(attempt: Attempt, ranks: list[LocalRank]) -> str | None:
    """None for a job on one host, and for one that meets at a file."""
    if attempt.is_complete or not attempt.world_size:
        return None
    addresses = [rank.process.get("rendezvous", str) for rank in ranks]
    if not any(addresses):
        # Ranks that are stuck before `init_process_group` are the ones that the leader must see.
        late = [rank for rank in ranks if rank.idle >= rank.process.hang_after / 2]
        addresses = [rank.process.get("master", str) for rank in late]
    for address in filter(None, addresses):
        port = address.rpartition(":")[2]
        if "/" not in address and port.isdecimal() and int(port) < 1 << 16:
            return address
    return None


class StoreWatch:
    def __init__(
        self,
        address: str,
        world_size: int,
        local: LocalRanks,
        files: AttemptFiles,
        judge: Judge,
        monitor: Monitor,
        clock: Clock,
    ) -> None:
        self._host = OwnHost(local, clock, measures_waiting=monitor.is_on)
        self.link = Link(address, world_size, self._host, clock)
        self._inquiry = Inquiry(self.link, clock)
        self._files = files
        self._judge = judge
        self._monitor = monitor
        self._attempt_id: str | None = None
        self._is_hopeless = False

    @property
    def excerpts_of_failures(self) -> list[Excerpt]:
        return list(self._inquiry.ended.values())

    def report(self, attempt: Attempt) -> None:
        self._attempt_id = attempt.published_id
        self._host.follow(attempt)
        self.link.poll(min(attempt.ranks))

    def report_the_end(self) -> None:
        """No rank runs here any more. The leader may still want to know how they ended."""
        if self.link.is_up:
            if self.link.lease.is_ours:
                with contextlib.suppress(OSError):
                    self._inquiry.read_digests(self._attempt_id)
            self.link.poll(
                None, at_once=self._host.has_failed and not self.link.has_told_of_failure
            )

    def news_for(self, attempt: Attempt) -> News:
        """A store may outlive an attempt, or serve two jobs."""
        news = self.link.lease.news
        is_foreign = news.attempt and attempt.published_id not in (None, news.attempt)
        return News() if is_foreign else news

    def lead(self, attempt: Attempt, hang_after: float, *, at_once: bool) -> bool:
        """Whether the job hangs beyond hope."""
        news = self.link.lease.news
        news.attempt = attempt.published_id
        try:
            testimony = self._inquiry.poll(attempt, hang_after, at_once=at_once)
        except OSError:  # the link will find out whether the store is gone
            return False
        if testimony and testimony.is_for_survey:
            self._monitor.survey(lambda: self._run_with(testimony))
        elif testimony and (examined := self._files.reading(lambda: self._examine(testimony))):
            self._is_hopeless = self._judge.conclude(examined, news)
            self._schedule(examined)
            self.link.lease.publish()
            return self._is_hopeless
        return at_once and self._is_hopeless and not self._inquiry.has_moved_on()

    def survey(self) -> None:
        """Leaks and the like show in a rank's own dump, so every host looks for them."""
        if not (self.link.lease.is_ours and self._inquiry.suspects_a_straggler):
            self._monitor.survey(lambda: self._run_with(None))

    def _schedule(self, examined: Examined) -> None:
        overdue_s = examined.longest_wait_s - examined.hang_after_s
        if examined.is_overdue:
            pause = min(max(2.0, 10 * examined.cost_s, overdue_s / 10), _LONGEST_PAUSE_S)
        else:
            pause = min(0.1 - overdue_s, examined.hang_after_s / 2)
        is_needed = examined.longest_wait_s >= examined.hang_after_s / 2
        self._inquiry.look_again_in(pause, is_needed=is_needed)

    def _examine(self, testimony: Testimony) -> Examined | None:
        return examine(
            lambda: self._attempts_with(testimony),
            testimony.lookalikes,
            looks_back=testimony.whole_rings,
        )

    def _run_with(self, testimony: Testimony | None) -> Run | None:
        attempts = self._attempts_with(testimony)
        return run_of(attempts[-1]) if attempts else None

    def _attempts_with(self, testimony: Testimony | None) -> list[Attempt]:
        """A host that does not answer may have its dumps in the folder, if that is shared."""
        if testimony is None:
            return self._files.own_attempts(other_hosts=False)
        return self._files.own_attempts(
            other_hosts=testimony.lacks_ranks,
            except_for=testimony.accounted_for,
            excerpts=list(testimony.excerpts.values()),
        )
