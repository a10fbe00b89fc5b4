"""Watches a job of several hosts through its store, as the leader or as one of the others."""

import contextlib

from rankscope.core.dump.attempts import Attempt
from rankscope.core.dump.excerpts import Excerpt
from rankscope.watch.attempt_files import AttemptFiles, watched_run
from rankscope.watch.clock import Clock
from rankscope.watch.exchange import inquiry
from rankscope.watch.exchange.inquiry import Inquiry, Testimony
from rankscope.watch.exchange.link import Link
from rankscope.watch.exchange.own_host import OwnHost
from rankscope.watch.exchange.store import is_tcp_address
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
    return next(filter(is_tcp_address, filter(None, addresses)), None)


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
        self._clock = clock
        self._files = files
        self._judge = judge
        self._monitor = monitor
        self._attempt_id: str | None = None
        self._has_led = False

    @property
    def excerpts_of_failures(self) -> list[Excerpt]:
        return list(self._inquiry.ended.values())

    def start_anew(self) -> None:
        """The job was restarted, and its store has stayed."""
        self._inquiry = Inquiry(self.link, self._clock)
        self.link.lease.news = News()

    def report(self, attempt: Attempt) -> None:
        self._attempt_id = attempt.published_id
        self._host.follow(attempt)
        self.link.poll(min(attempt.ranks), at_once=self._has_untold_failure())
        self._has_led = self.link.lease.is_ours

    def report_the_end(self, *, is_last: bool = False) -> None:
        """No rank runs here any more. The last verdict needs to know how others ended."""
        if self.link.is_up:
            if self._has_led and (is_last or self._inquiry.are_digests_due()):
                with contextlib.suppress(OSError):
                    self._inquiry.read_digests(self._attempt_id)
            self.link.poll(None, at_once=self._has_untold_failure())

    def news_for(self, attempt: Attempt) -> News:
        """A store may outlive an attempt, or serve two jobs."""
        news = self.link.lease.news
        return news if attempt.published_id in (None, news.attempt) else News()

    def lead(self, attempt: Attempt, hang_after: float) -> bool:
        """Whether the job hangs beyond hope."""
        news = self.link.lease.news
        news.attempt = attempt.published_id
        try:
            testimony = self._inquiry.poll(
                attempt, hang_after, may_survey=self._monitor.is_survey_due
            )
        except OSError:  # the link will find out whether the store is gone
            return False
        if testimony and testimony.is_for_survey:
            self._monitor.survey(lambda: watched_run(self._attempts_with(testimony)))
        elif testimony and (examined := self._files.reading(lambda: self._examine(testimony))):
            is_hopeless = self._judge.conclude(examined, news)
            self._schedule(examined)
            self.link.lease.publish()
            return is_hopeless
        return False

    def survey(self) -> None:
        """Leaks and the like show in a rank's own dump, so every host looks for them."""
        leads = self.link.lease.is_ours
        if not (leads and self._inquiry.suspects_a_straggler):
            # Drift shows only between ranks, so the leader also reads the folder, if it is shared.
            other_hosts = leads and self.link.world_size <= inquiry.MOST_WITNESSES
            self._monitor.survey(
                lambda: watched_run(self._files.own_attempts(other_hosts=other_hosts))
            )

    def _has_untold_failure(self) -> bool:
        """Its peers fail soon after, and the store may go with them."""
        link = self.link
        is_heard = link.is_up and not link.lease.is_ours
        return is_heard and self._host.has_failed and not link.has_told_of_failure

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

    def _attempts_with(self, testimony: Testimony) -> list[Attempt]:
        """A host that does not answer may have its dumps in the folder, if that is shared."""
        return self._files.own_attempts(
            other_hosts=testimony.lacks_ranks,
            except_for=testimony.accounted_for,
            excerpts=list(testimony.excerpts.values()),
        )
