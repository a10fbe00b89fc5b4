"""The leader's look at the dumps in the output folder: for one host, or many without a store."""

from rankscope.watch.attempt_files import AttemptFiles
from rankscope.watch.clock import Clock
from rankscope.watch.judge import Judge, examine
from rankscope.watch.lease import News
from rankscope.watch.local_ranks import IDLE_AFTER_S, LocalRank

_ANALYZE_EVERY_S = 2.0
_COST_SHARE = 0.01  # of one core, while all is well


class FolderWatch:
    def __init__(self, files: AttemptFiles, judge: Judge, clock: Clock) -> None:
        self._files = files
        self._judge = judge
        self._clock = clock
        self._due = self._analyzed_at = clock.now()
        self._cost_s = 0.0

    def look(self, ranks: list[LocalRank], news: News) -> bool:
        """Whether the job hangs beyond hope."""
        began = self._clock.now()
        if not self._is_due(ranks):
            return False
        examined = self._files.reading(
            lambda: examine(lambda: self._files.own_attempts(other_hosts=True))
        )
        if examined is None:
            return False
        self._analyzed_at, self._cost_s = began, examined.cost_s
        # A wait may begin unannounced, as one in `init_process_group` does.
        pause = min(max(_ANALYZE_EVERY_S, self._cost_s / _COST_SHARE), examined.hang_after_s)
        pause = max(pause, 10 * self._cost_s)
        if examined.is_overdue:
            pause = max(1.0, 10 * self._cost_s)
        elif examined.longest_wait_s >= 0:
            pause = min(pause, examined.hang_after_s - examined.longest_wait_s + 0.1)
        self._due = began + pause
        news.trouble = examined.longest_wait_s >= examined.hang_after_s / 2
        is_hopeless = self._judge.conclude(examined, news)
        if is_hopeless or news.verdict:
            news.runs = list(examined.attempt.runs)
        return is_hopeless

    def _is_due(self, ranks: list[LocalRank]) -> bool:
        now = self._clock.now()
        # A job that has just fallen silent may be in a deadlock, which is told at once.
        fell_idle = any(self._analyzed_at < rank.active_at + IDLE_AFTER_S <= now for rank in ranks)
        return now >= self._due or (fell_idle and now - self._analyzed_at >= 10 * self._cost_s)
