"""Finds the memory behind tensors and autograd graphs. It runs no operator and no user code."""

import contextlib
import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

HOST_DEVICE = -1  # as in core/model/tables.py, which imports numpy

_DEEPEST_WRAPPING = 3


class Storage(NamedTuple):
    device: Any
    """A `torch.device`."""
    address: int
    bytes: int

    @property
    def device_number(self) -> int:
        return HOST_DEVICE if self.device.type == "cpu" else self.device.index or 0


def is_plain_tensor(value: object) -> bool:
    """Wrappers such as DTensor have no storage of their own."""
    kind: Any = type(value)
    tensor = sys.modules["torch"].Tensor
    return issubclass(kind, tensor) and kind.__torch_dispatch__ is tensor.__torch_dispatch__


def storages_in(value: Any, depth: int = _DEEPEST_WRAPPING) -> Iterator[Storage]:
    """Of a tensor, or of those in a wrapper or container. Call it with torch functions disabled."""
    if is_plain_tensor(value):
        with contextlib.suppress(RuntimeError):  # sparse tensors have no storage
            storage = value.untyped_storage()
            if storage.device.type != "meta" and (size := storage.nbytes()):
                yield Storage(storage.device, storage.data_ptr(), size)
    elif depth:
        for part in _parts_of(value):
            yield from storages_in(part, depth - 1)


def _parts_of(value: Any) -> list[object]:
    if type(value) in (list, tuple):
        return list(value)
    if issubclass(type(value), dict):
        return list(dict.values(value))
    if issubclass(type(value), sys.modules["torch"].Tensor):
        # DTensor keeps its shard in a slot, and other wrappers keep theirs in attributes.
        return [getattr(value, "_local_tensor", None), *vars(value).values()]
    return []


def node_of(tensor: Any) -> Any:
    try:
        return tensor.grad_fn
    except RuntimeError:  # a view whose base was changed in place
        return None


class GraphWalk:
    """It visits each node once, and keeps the nodes alive, so it must be short-lived."""

    def __init__(self) -> None:
        self.nodes: dict[int, Any] = {}
        self._saved_names: dict[type, list[str]] = {}

    def new_nodes(self, roots: Iterable[Any]) -> Iterator[Any]:
        waiting = [node_of(tensor) for tensor in roots]
        while waiting:
            node = waiting.pop()
            if node is not None and id(node) not in self.nodes:
                self.nodes[id(node)] = node
                yield node
                with contextlib.suppress(RuntimeError):
                    waiting += [following for following, _ in node.next_functions]

    def saved_by(self, node: object) -> Iterator[object]:
        # `_saved_*` would unpack them, which under checkpointing runs the model again.
        if type(node) not in self._saved_names:
            names = [name for name in dir(type(node)) if name.startswith("_raw_saved_")]
            self._saved_names[type(node)] = names
        for name in self._saved_names[type(node)]:
            with contextlib.suppress(AttributeError, RuntimeError):
                saved = getattr(node, name)
                yield from [entry.data for entry in (saved if type(saved) is tuple else [saved])]
