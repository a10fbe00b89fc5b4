from rankscope.core.capture.import_hook import when_imported
from rankscope.core.capture.source import Source


class Resources(Source):
    name = "resources"
    description = "files, sockets, directories, threads, groups and Work that are left open"
    is_sanitizer = True
    needs_torch = False  # much is opened while modules are imported

    def start(self) -> None:
        from rankscope_sanitizer.memory.capture.usage_log import UsageLog
        from rankscope_sanitizer.resources.capture.python_hooks import PythonHooks
        from rankscope_sanitizer.resources.capture.registry import Registry

        self._registry = self.session.kept(Registry)
        self.subscribe(self.session.kept(UsageLog).sampling, self._registry.sweep)
        PythonHooks(self, self._registry).install()
        self.on_stop(when_imported("torch", self.guard(self._hook_torch)))

    def finish(self) -> None:
        self._registry.sweep()

    def _hook_torch(self) -> None:
        from rankscope_sanitizer.resources.capture.torch_hooks import TorchHooks

        TorchHooks(self, self._registry).install()
