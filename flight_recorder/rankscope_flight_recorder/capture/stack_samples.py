import threading

from rankscope.core.capture.source import Source, Unavailable
from rankscope.core.capture.step_signal import Pause


class StackSamples(Source):
    name = "stacks"
    description = "the Python stacks of all threads, 20 times a second"
    needs_torch = False

    def start(self) -> None:
        from rankscope._native import capture

        self.on_stop(lambda: capture.set_sampling(False))
        if not capture.set_sampling(True):
            raise Unavailable(
                "this interpreter's frames cannot be read",
                "It needs CPython 3.10 to 3.14 with a GIL, and process_vm_readv or /proc/self/mem.",
            )
        self._named: set[int | None] = set()
        self.subscribe(self.session.step_finished, self._name_threads)

    def _name_threads(self, _: int) -> Pause:
        names = {thread.native_id: thread.name for thread in threading.enumerate()}
        if names.keys() != self._named:
            self._named = set(names)
            self.session.note("thread_names", names=list(names.items())[:64])
        return Pause(steps=min(self.session.step_finished.turn, 256))
