"""A cheap guess, made in the job, that something grows. The analyzer decides whether it leaks."""

import collections

_CALM_SAMPLES_TO_FORGET = 200
_RECENT_SAMPLES = 16


class Rising:
    def __init__(self, least_rise: int) -> None:
        self._least_rise = least_rise
        self._start: int | None = None
        self._highest = self._calm_samples = 0
        self.rises = 0
        """New highs since it was last calm for long."""

    @property
    def gain(self) -> int:
        return self._highest - (self._start or 0)

    def see(self, level: int) -> None:
        self._calm_samples += 1
        if self._start is None or self._calm_samples > _CALM_SAMPLES_TO_FORGET:
            self._start = self._highest = max(level, self._highest)
            self.rises = self._calm_samples = 0
        elif level >= self._highest + self._least_rise:
            self._highest, self._calm_samples = level, 0
            self.rises += 1


class BlockCount:
    """Small tensors can only leak by their number. Their sizes vary with every batch."""

    def __init__(self) -> None:
        self._recent: collections.deque[int] = collections.deque(maxlen=_RECENT_SAMPLES)
        self._samples = self._rose_at = self._holds_until = 0

    def piles_up(self, blocks: int) -> bool:
        """After a rise it holds long enough to see the next, even if those come once an epoch."""
        self._samples += 1
        if blocks > max(self._recent, default=-1):
            since_last_rise = self._samples - self._rose_at
            until = self._samples + max(_RECENT_SAMPLES, 2 * since_last_rise)
            self._rose_at, self._holds_until = self._samples, max(self._holds_until, until)
        self._recent.append(blocks)
        return self._samples < self._holds_until
