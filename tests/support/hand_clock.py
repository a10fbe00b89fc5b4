"""A watcher's clock that moves only when it is told to."""

from rankscope.watch.clock import Clock


class HandClock(Clock):
    seconds = 100.0

    def now(self):
        return self.seconds

    def sleep(self, seconds):
        self.seconds += seconds
