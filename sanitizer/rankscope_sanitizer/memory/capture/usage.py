from rankscope.core.capture.source import Source
from rankscope_sanitizer.memory.capture.usage_log import UsageLog


class Usage(Source):
    name = "memory"
    description = "the history of memory, descriptors and threads, in which leaks are found"
    needs_torch = False

    def start(self) -> None:
        self._log = self.session.kept(UsageLog)
        self.subscribe(self.session.step_finished, self._log.count_step)
        # A job that never steps, such as one that only infers, goes by its collectives.
        self.subscribe(self.session.collectives_counted, self._log.count_collectives)

    def finish(self) -> None:
        self._log.sample_if_empty()
