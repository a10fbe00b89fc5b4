"""The parameters and buffers of the models that the job trains, by name."""

import collections
import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from rankscope_sanitizer.tap import models
from rankscope_sanitizer.tap.training_loop import parameters_in

_MOST_HEAP_WALKS = 16
_STEPS_BETWEEN_LOOKS = 64


class TrainedTensor(NamedTuple):
    """It holds no tensor, not even weakly, which would stop `swap_tensors`."""

    name: str
    fetch: Callable[[], Any]
    is_buffer: bool = False
    member: models.Member | None = None

    @property
    def is_loose(self) -> bool:
        """An optimizer holds it, and no model does."""
        return self.member is None


class TrainedTensors:
    """Get it with `session.kept`, and use it inside `unseen`.

    A model counts as trained once it has a gradient, or a parameter in an optimizer.
    """

    def __init__(self, session: object) -> None:
        self._tensors: dict[str, TrainedTensor] = {}
        self._models: dict[str, weakref.ref[Any]] = {}
        self._names_used: collections.Counter[str] = collections.Counter()
        self._optimizers: weakref.WeakKeyDictionary[Any, set[int]] = weakref.WeakKeyDictionary()
        self._heap_walks = self._steps = 0
        self._called: Callable[[], Any] = lambda: None
        self.lowest_data_parallel_rank: int | None = None
        self.listings = 0
        """Grows whenever the tensors may be others than before."""

    def present(self) -> list[tuple[TrainedTensor, Any]]:
        pairs = [(trained, trained.fetch()) for trained in self._tensors.values()]
        if any(tensor is None for _, tensor in pairs):
            self._list_members()
            pairs = [(trained, trained.fetch()) for trained in self._tensors.values()]
        return [pair for pair in pairs if pair[1] is not None]

    def meet_module(self, module: Any) -> None:
        self._called = weakref.ref(module)

    def meet_backward(self) -> None:
        if not self._heap_walks or not self._tensors:
            self._find_models(set())

    def meet_optimizer(self, optimizer: Any) -> None:
        counts = self._optimizers.setdefault(optimizer, set())
        count = sum(len(group["params"]) for group in optimizer.param_groups)
        if count not in counts:
            counts.add(count)
            held = set(map(id, parameters_in(optimizer)))
            if held - {id(tensor) for _, tensor in self.present()}:
                self._find_models(held)

    def step_finished(self) -> None:
        """A model may gain a layer at any time."""
        self._steps += 1
        if self._steps % _STEPS_BETWEEN_LOOKS == 0:
            self._list_members()

    def _find_models(self, held: set[int]) -> None:
        if self._heap_walks >= _MOST_HEAP_WALKS:
            return
        self._heap_walks += 1
        called = self._called()
        root_of = models.roots_by_parameter(*([] if called is None else [called]))
        in_optimizer = {id(root_of[key]) for key in held if key in root_of}
        known = {id(model()) for model in self._models.values()}
        roots = {id(root): root for root in root_of.values() if id(root) not in known}
        trained = [
            root for key, root in roots.items() if key in in_optimizer or models.has_gradients(root)
        ]
        for root in sorted(trained, key=lambda root: -len(models.modules_of(root))):
            self._models[self._unused(models.name_of(root))] = weakref.ref(root)
            if self.lowest_data_parallel_rank is None:
                self.lowest_data_parallel_rank = models.lowest_data_parallel_rank(root)
        self._list_members()

    def _unused(self, name: str) -> str:
        self._names_used[name] += 1
        return name if self._names_used[name] == 1 else f"{name}#{self._names_used[name]}"

    def _list_members(self) -> None:
        self._models = {name: model for name, model in self._models.items() if model() is not None}
        self._tensors.clear()
        self.listings += 1
        listed = set()
        for model_name, model in self._models.items():
            for member in models.members_of(model()):
                tensor = member.tensor()
                if id(tensor) not in listed and not torch.nn.parameter.is_lazy(tensor):
                    listed.add(id(tensor))
                    name = f"{model_name}.{member.name}"
                    self._tensors[name] = TrainedTensor(
                        name, member.tensor, member.is_buffer, member
                    )
        for optimizer in self._optimizers:
            for index, group in enumerate(optimizer.param_groups):
                for position, tensor in enumerate(group["params"]):
                    if id(tensor) not in listed:
                        listed.add(id(tensor))
                        name = f"{type(optimizer).__name__}.param_groups[{index}][{position}]"
                        fetch = functools.partial(
                            models.parameter_at, weakref.ref(optimizer), index, position
                        )
                        self._tensors[name] = TrainedTensor(name, fetch)
