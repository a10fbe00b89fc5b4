import gc

from rankscope.core.capture.source import Source


class GarbageCollections(Source):
    name = "gc"
    description = "garbage collections"
    needs_torch = False

    def start(self) -> None:
        from rankscope._native import capture

        gc.callbacks.append(capture.on_collection)
        self.on_stop(lambda: gc.callbacks.remove(capture.on_collection))
