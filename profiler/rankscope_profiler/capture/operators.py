from typing import Any

from rankscope.core.capture.module_paths import ModulePaths
from rankscope.core.capture.source import Source


class Operators(Source):
    name = "operators"
    description = "operators and backward nodes, with their lines and modules"
    uses_torch_abi = True

    def start(self) -> None:
        import torch

        from rankscope._native import operators

        self._paths = self.session.kept(ModulePaths)
        self.subscribe(self._paths.outdated, operators.forget_module)
        # Not `__call__`, which is the same function until a tracer or the job replaces it.
        call = torch.nn.Module._wrapped_call_impl
        operators.set_module_namer(call.__code__, self.guard(self._name_of))
        self.on_stop(operators.stop)
        operators.start()

    def _name_of(self, module: Any) -> int:
        return self.session.intern(self._paths.path_of(module))
