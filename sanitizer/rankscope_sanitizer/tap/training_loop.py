"""Hooks on the parts of a training loop, none of which costs a compiled graph."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import register_optimizer_step_pre_hook

from rankscope.core.capture.source import Source
from rankscope.core.capture.steps import OptimizerCalls
from rankscope.core.capture.wrappers import never_compile, wrap
from rankscope_sanitizer.tap.tensors import unseen_hook

_NOT_OPTIONS = {"params", "lr", "initial_lr", "foreach", "fused", "capturable", "differentiable"}
_NUMBERS = {bool, int, float}


def watch_backward(
    source: Source,
    before: Callable[[Sequence[Any]], object],
    after: Callable[[], object] = lambda: None,
) -> None:
    """Both run `unseen`. `before` gets the tensors from which the pass starts.

    `autograd.grad` is left out, and so is a pass inside another, as of a checkpoint.
    """

    def begins(
        outputs: Sequence[Any], *_: object, accumulate_grad: bool = False, **__: object
    ) -> bool:
        is_training = accumulate_grad and torch._C._current_graph_task_id() < 0
        if is_training:
            before([output for output in outputs if torch.is_tensor(output)])
        return is_training

    ends = unseen_hook(source, lambda is_training: is_training and after())
    wrap(source, torch.autograd, "_engine_run_backward", unseen_hook(source, begins), ends)


def watch_optimizers(source: Source, before: Callable[[Any, bool], object]) -> None:
    """`before(optimizer, has_closure)` runs `unseen`, ahead of each step that is not compiled."""
    guarded, calls = unseen_hook(source, before), source.session.kept(OptimizerCalls)

    def hook(optimizer: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        if not is_dynamo_compiling() and not calls.is_dry_run:
            guarded(optimizer, any(map(callable, (*args[1:], *kwargs.values()))))

    never_compile(source, hook)
    source.on_stop(register_optimizer_step_pre_hook(hook).remove)


def parameters_in(optimizer: Any) -> Iterator[Any]:
    for group in optimizer.param_groups:
        yield from group["params"]


def state_tensors(optimizer: Any, parameter: Any) -> list[Any]:
    state = optimizer.state.get(parameter)
    return (
        [item for item in state.values() if torch.is_tensor(item)]
        if isinstance(state, dict)
        else []
    )


def learning_rate_of(group: dict[str, Any]) -> float:
    """-1 if it is on a device, where reading it would wait."""
    rate = group.get("lr")
    if isinstance(rate, torch.Tensor) and rate.is_cpu and rate.numel() == 1:
        rate = rate.item()
    return float(rate) if isinstance(rate, int | float) else -1.0


def options_of(optimizer: Any) -> tuple[tuple[str, object], ...]:
    """Each name and value that any group has, apart from the learning rate."""
    options = {
        option: None
        for group in optimizer.param_groups
        for option in group.items()
        if option[0] not in _NOT_OPTIONS and _is_plain(option[1])
    }
    return tuple(options)


def settings_hash(optimizer: Any, options: tuple[tuple[str, object], ...]) -> int:
    """Python hashes numbers alike in every process, but not names."""
    rates = map(learning_rate_of, optimizer.param_groups)
    name = zlib.crc32(type(optimizer).__name__.encode())
    return hash((name, *[value for _, value in options], *rates)) & 0xFFFFFFFF


def _is_plain(value: Any) -> bool:
    if type(value) is tuple:
        return _NUMBERS.issuperset(map(type, value))
    return type(value) in _NUMBERS
