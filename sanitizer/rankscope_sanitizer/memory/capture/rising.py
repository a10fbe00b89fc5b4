"""A cheap guess, made in the job, that something grows. The analyzer decides whether it leaks."""

_CALM_SAMPLES_TO_FORGET = 200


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
