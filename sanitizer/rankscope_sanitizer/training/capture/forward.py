"""What a call of the model is given, and which mode it runs in. Use these inside `unseen`."""

import collections
import itertools
import math
import sys
import traceback
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.dropout import _DropoutNd

from rankscope.core.model.frames import Frame
from rankscope_sanitizer.tap import models
from rankscope_sanitizer.tap.tensors import local_part
from rankscope_sanitizer.training.capture.measures import Norms, combined_hash, combined_norm

_MOST_TENSORS, _MOST_OBJECTS = 16, 256


class Batch:
    def __init__(self, args: Any, kwargs: Any) -> None:
        tensors = _tensors_in([*args, *kwargs.values()])
        self.is_activation = any(tensor.requires_grad for tensor in tensors)
        self.norms = Norms(dict(enumerate(tensors)), exact=True)
        # Beside real numbers, integers are labels or positions, and have no scale to speak of.
        has_floats = any(tensor.is_floating_point() for tensor in tensors)
        self._sizes = [
            local_part(tensor).numel() if tensor.is_floating_point() or not has_floats else 0
            for tensor in tensors
        ]
        self.size = sum(self._sizes)

    def hash(self) -> int:
        """0 if nothing of it could be read."""
        hashes = [digest for norm, digest in self.norms.collect().values() if norm != -1]
        return combined_hash(hashes) if hashes else 0

    def rms(self) -> float:
        pairs = zip(self.norms.collect().values(), self._sizes, strict=True)
        norm = combined_norm([norm for (norm, _), size in pairs if size])
        return -1.0 if norm == -1 else norm / math.sqrt(self.size)


def _tensors_in(arguments: list[Any]) -> list[Any]:
    """Looks into containers and plain objects, and runs none of the job's code to do so."""
    tensors: list[Any] = []
    waiting = collections.deque(arguments)
    for _ in range(_MOST_OBJECTS):
        if not waiting or len(tensors) == _MOST_TENSORS:
            break
        item = waiting.popleft()
        if not issubclass(type(item), torch.Tensor):
            waiting.extend(_contents(item))
        elif not issubclass(type(item), torch.nn.Parameter):
            tensors.append(item)
    return tensors


def _contents(item: Any) -> Iterable[Any]:
    for container in (tuple, list):
        if issubclass(type(item), container):
            return container.__getitem__(item, slice(_MOST_OBJECTS))
    if issubclass(type(item), dict):
        return dict.values(item) if dict.__len__(item) < _MOST_OBJECTS else ()
    if callable(item):
        return ()
    try:
        return [object.__getattribute__(item, "__dict__")]
    except AttributeError:
        return ()


class Layers:
    """Those of one model that act differently in training and in evaluation."""

    def __init__(self, root: Any) -> None:
        self.name = models.name_of(root)
        self.is_trainable = _is_trainable(root)
        self._model = weakref.ref(models.unwrapped(root))
        self._dropout: list[weakref.ref[Any]] = []
        self._statistics: list[weakref.ref[Any]] = []
        for parent in models.modules_of(root):
            for layer in vars(parent).get("_modules", {}).values():
                # A frozen part of a model is often left in evaluation mode on purpose.
                if isinstance(layer, _DropoutNd) and layer.p > 0 and _is_trainable(parent):
                    self._dropout.append(weakref.ref(layer))
                elif (
                    isinstance(layer, _NormBase)
                    and layer.track_running_stats
                    and _is_trainable(layer if layer.affine else parent)
                ):
                    self._statistics.append(weakref.ref(layer))

    @property
    def is_training(self) -> bool:
        return bool(getattr(self._model(), "training", True))

    def dropout_in_mode(self, training: bool) -> int:
        return _count(self._dropout, training)

    def statistics_in_mode(self, training: bool) -> int:
        return _count(self._statistics, training)


def _count(layers: "list[weakref.ref[Any]]", training: bool) -> int:
    return [getattr(layer(), "training", None) for layer in layers].count(training)


def _is_trainable(module: Any) -> bool:
    members = models.members_of(module)
    return any(not member.is_buffer and member.tensor().requires_grad for member in members)


def frames_of_model_caller() -> list[tuple[str, int, str]]:
    """Up to the outermost module call. None if a framework made it: its own lines say more."""
    # Without this frame, which would refer to itself and keep the others alive.
    frames = list(traceback.walk_stack(sys._getframe(1)))[::-1]
    module_call = torch.nn.Module._wrapped_call_impl.__code__
    outside = itertools.takewhile(lambda pair: pair[0].f_code is not module_call, frames)
    callers = [
        Frame(frame.f_code.co_filename, line or 0, frame.f_code.co_name) for frame, line in outside
    ]
    nearest = next((frame for frame in reversed(callers) if not frame.is_framework), None)
    if nearest is None or not nearest.is_user_code:
        return []
    return [(frame.file, frame.line, frame.function) for frame in callers]


def is_updating_statistics() -> bool:
    """torch's `update_bn` runs a model in training mode and without gradients on purpose."""
    frame: Any = sys._getframe()
    while frame and frame.f_globals.get("__name__") != "torch.optim.swa_utils":
        frame = frame.f_back
    return frame is not None and frame.f_code.co_name == "update_bn"
