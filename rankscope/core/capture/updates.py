"""Tells which calls of `Optimizer.step` make up one update of the model.

An update may step one optimizer for each group of parameters (DeepSpeed), one optimizer for each
parameter (in the backward pass), or several optimizers in a chain. Its first call is known by the
parameter that it begins with.
"""

import weakref
from collections import Counter
from typing import Any, NamedTuple

_STEPS_TO_TAKE_OVER = 100
_MOST_OTHERS = 1 << 16


class _Lead(NamedTuple):
    optimizer: "weakref.ref[Any]"
    parameter: int
    """An `id`. A weak reference would make `torch.utils.swap_tensors` refuse the parameter."""


class Updates:
    def __init__(self) -> None:
        self._lead: _Lead | None = None
        self._steps_of_others: Counter[int] = Counter()
        self._graph_position = -1
        self._calls = 0
        self._usual_calls = 1
        self._is_regular = True
        self._is_pending = False

    def after_call(self, optimizer: Any, graph_position: int) -> int:
        """How many updates have ended. `graph_position` moves with each forward pass."""
        parameter = _first_parameter(optimizer)
        if self._is_only_call(optimizer, parameter):
            self._graph_position = graph_position
            return 1
        has_run_forward = graph_position != self._graph_position
        ended = 0
        if self._begins_update(optimizer, parameter, has_run_forward):
            if self._is_pending:
                # A part of the chain did not come, so waiting for its end is not reliable.
                ended, self._is_regular = 1, False
            self._usual_calls = max(self._calls, 1) if self._is_regular else 1
            self._lead = _Lead(weakref.ref(optimizer), parameter)
            self._steps_of_others.clear()
            self._graph_position, self._calls, self._is_pending = graph_position, 1, True
        elif not has_run_forward:
            self._calls += 1
        if self._is_pending and self._calls >= self._usual_calls:
            ended, self._is_pending = ended + 1, False
        return ended

    def _is_only_call(self, optimizer: Any, parameter: int) -> bool:
        """The usual job, for which the rest of `after_call` would change nothing else."""
        if self._lead is None or self._is_pending or self._calls != 1 or self._steps_of_others:
            return False
        leading, leading_parameter = self._lead
        return leading() is optimizer and parameter == leading_parameter

    def _begins_update(self, optimizer: Any, parameter: int, has_run_forward: bool) -> bool:
        leading = self._lead.optimizer() if self._lead else None
        if self._lead is None or leading is None:
            return True
        is_alike = (optimizer is leading, parameter == self._lead.parameter)
        if all(is_alike) or (any(is_alike) and has_run_forward):
            return True
        # The leading optimizer may have served only a warm-up, and still be alive.
        if len(self._steps_of_others) >= _MOST_OTHERS:
            return True
        self._steps_of_others[parameter] += 1
        return self._steps_of_others[parameter] >= _STEPS_TO_TAKE_OVER


def _first_parameter(optimizer: Any) -> int:
    for group in getattr(optimizer, "param_groups", ()):
        for parameter in group.get("params", ()):
            return id(parameter)
    return id(optimizer)
