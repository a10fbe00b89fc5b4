from typing import Any

from rankscope.core.capture.module_paths import ModulePaths
from rankscope.core.capture.settings import Settings
from rankscope.core.capture.source import Source
from rankscope.core.capture.tensor_fields import find_tensor_fields

_SHAPES_EVERY = 7
"""If all steps are detailed. A prime, so as not to follow work that is done every so many steps."""


class Operators(Source):
    name = "operators"
    description = "operators and backward nodes, with their lines, modules and shapes"
    uses_torch_abi = True

    def start(self) -> None:
        import torch

        from rankscope._native import operators

        self._paths = self.session.kept(ModulePaths)
        self.subscribe(self._paths.outdated, operators.forget_module)
        # Not `__call__`, which is the same function until a tracer or the job replaces it.
        call = torch.nn.Module._wrapped_call_impl
        operators.set_module_namer(call.__code__, self.guard(self._name_of))
        find_tensor_fields()
        self.on_stop(operators.stop)
        self._record_shapes = operators.record_shapes
        self._chooses_shapes = False
        self._follow_settings(self.session.settings)
        self.subscribe(self.session.settings_applied, self._follow_settings)
        operators.start()

    def _follow_settings(self, settings: Settings) -> None:
        if settings.detail == "always" and not self._chooses_shapes:
            self._chooses_shapes = True
            self.subscribe(self.session.step_finished, self._choose_shapes)

    def _choose_shapes(self, step: int) -> None:
        is_always = self.session.settings.detail == "always"
        self._record_shapes(not is_always or step % _SHAPES_EVERY == 1)

    def _name_of(self, module: Any) -> int:
        name = self.session.intern(self._paths.path_of(module))
        return -name if self._paths.is_shared(module) else name
