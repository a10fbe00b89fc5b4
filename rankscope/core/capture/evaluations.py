"""Tells native/phases/evaluation_log.h when gradients are turned off and on."""

import functools
from collections.abc import Callable
from typing import Any

from rankscope.core.capture.import_hook import hide_this_frame
from rankscope.core.capture.source import Source
from rankscope.core.capture.wrappers import never_compile


class Evaluations(Source):
    name = "evaluations"
    description = "stretches that run a model without gradients and make no update"
    uses_torch_abi = True

    def start(self) -> None:
        import torch

        from rankscope._native import phases

        self.on_stop(phases.stop)
        phases.start(torch.nn.Module._wrapped_call_impl.__code__)
        # `no_grad` goes through the first. Its own methods must stay: TorchScript compiles them.
        switches = (
            (torch.set_grad_enabled, "__init__"),
            (torch.set_grad_enabled, "__exit__"),
            (torch.inference_mode, "__enter__"),
            (torch.inference_mode, "__exit__"),
        )
        for owner, name in switches:
            switch = _observed(vars(owner)[name])
            self.patch(owner, name, switch)
        never_compile(self, switch)


def _observed(original: Callable[..., None]) -> Callable[..., None]:
    """Every optimizer step comes through here, so the wrapper calls only native functions."""
    from torch import is_grad_enabled
    from torch.compiler import is_dynamo_compiling

    from rankscope._native.phases import grad_mode_switched

    @functools.wraps(original)
    def switch(*args: Any, **kwargs: Any) -> None:
        if is_dynamo_compiling():
            return original(*args, **kwargs)
        was_enabled = is_grad_enabled()
        try:
            original(*args, **kwargs)
        except BaseException as error:
            hide_this_frame(error)
            raise
        return grad_mode_switched(was_enabled, is_grad_enabled())

    return switch
