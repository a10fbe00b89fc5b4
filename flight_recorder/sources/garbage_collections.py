import gc
import time

from rankscope.core.capture.source import Source
from rankscope.core.span_kind import SpanKind

_SHORTEST_NS = (
    100_000  # the youngest generation is collected all the time, and would flood the ring
)


class GarbageCollections(Source):
    name = "gc"
    description = "garbage collections"
    needs_torch = False

    def start(self) -> None:
        from rankscope._native import capture

        self._now = capture.now
        self._names = [self.session.intern(f"gc generation {number}") for number in range(3)]
        self._began: tuple[int, int] | None = None
        hook = self.guard(self._on_collection)
        gc.callbacks.append(hook)
        self.on_stop(lambda: gc.callbacks.remove(hook))

    def _on_collection(self, phase: str, info: dict[str, int]) -> None:
        if phase == "start":
            self._began = self._now(), time.monotonic_ns()
        elif self._began and time.monotonic_ns() - self._began[1] >= _SHORTEST_NS:
            name = self._names[info["generation"]]
            self.recorder.add_span(SpanKind.GARBAGE_COLLECTION, name, self._began[0])


SOURCE = GarbageCollections
