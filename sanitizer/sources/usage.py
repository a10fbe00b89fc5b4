from rankscope.core.capture.source import Source
from rankscope.sanitizer.memory.usage_log import UsageLog


class Usage(Source):
    name = "memory"
    description = "the history of memory, descriptors and threads, in which leaks are found"
    needs_torch = False

    def start(self) -> None:
        self._log = self.session.kept(UsageLog)
        self.subscribe(self.session.step_finished, self._log.count_step)
        if not self._log.steps:
            # A job that never steps, such as one that only infers, goes by its collectives.
            self._collective_listener = self.guard(self._on_collective)
            self.session.collective_issued.connect(self._collective_listener)
            self.on_stop(self._ignore_collectives)

    def finish(self) -> None:
        self._log.sample_if_empty()

    def _on_collective(self, _: object) -> None:
        if self._log.steps:
            self._ignore_collectives()
        else:
            self._log.count_collective()

    def _ignore_collectives(self) -> None:
        self.session.collective_issued.disconnect(self._collective_listener)


SOURCE = Usage
