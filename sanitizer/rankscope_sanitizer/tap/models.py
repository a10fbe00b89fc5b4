"""Finds the job's models, their tensors, and which ranks are declared to hold copies of each."""

import contextlib
import gc
import re
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.parallel import DistributedDataParallel

_WRAPPER_NAMES = re.compile(r"\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")


class Member(NamedTuple):
    """A tensor of a model. It is looked up for each check, since the job may replace it."""

    name: str
    is_buffer: bool
    owner: "weakref.ref[Any]"
    attribute: str
    lowest_replica: int | None
    is_statistic: bool
    """Of a normalisation layer, and so each rank's own."""

    def tensor(self) -> Any:
        owner = self.owner()
        table = "_buffers" if self.is_buffer else "_parameters"
        try:
            return None if owner is None else vars(owner)[table][self.attribute]
        except KeyError:
            return None


def roots_by_parameter(*known: Any) -> dict[int, Any]:
    """The outermost module around each parameter, by the parameter's `id`. This walks the heap.

    The walk misses what `gc.freeze` has hidden, apart from the `known` modules.
    """
    modules = [
        *known,
        *(item for item in gc.get_objects() if issubclass(type(item), torch.nn.Module)),
    ]
    inner = {id(child) for module in modules for child in _table(module, "_modules").values()}
    trees = [list(_walk(module, "", None, set())) for module in modules if id(module) not in inner]
    roots = {}
    # Traced graphs hold a model's parameters too. The whole model wins, and its DDP wrapper most.
    for tree in sorted(trees, key=lambda tree: (any(ddp for *_, ddp in tree), len(tree))):
        for _, module, _ in tree:
            roots.update(dict.fromkeys(map(id, _table(module, "_parameters").values()), tree[0][1]))
    roots.pop(id(None), None)
    return roots


def has_optimizer() -> bool:
    return any(issubclass(type(item), torch.optim.Optimizer) for item in gc.get_objects())


def has_gradients(root: Any) -> bool:
    parameters = (member.tensor() for member in members_of(root) if not member.is_buffer)
    return any(parameter.is_leaf and parameter.grad is not None for parameter in parameters)


def modules_of(root: Any) -> list[Any]:
    return [module for _, module, _ in _walk(root, "", None, set())]


def members_of(root: Any) -> Iterator[Member]:
    seen = set()
    for prefix, module, ddp in _walk(root, "", None, set()):
        for is_buffer, table in ((False, "_parameters"), (True, "_buffers")):
            is_statistic = is_buffer and isinstance(module, _NormBase)
            for attribute, tensor in _table(module, table).items():
                if tensor is None or id(tensor) in seen:
                    continue
                seen.add(id(tensor))
                name = _WRAPPER_NAMES.sub("", prefix + attribute)
                lowest = _lowest_in_ddp(ddp, tensor) if ddp else None
                yield Member(name, is_buffer, weakref.ref(module), attribute, lowest, is_statistic)


def parameter_at(optimizer: "weakref.ref[Any]", group: int, position: int) -> Any:
    try:
        return getattr(optimizer(), "param_groups", ())[group]["params"][position]
    except IndexError:
        return None


def unwrapped(root: Any) -> Any:
    inner = _table(root, "_modules")
    wrapped = inner.get("module") if isinstance(root, DistributedDataParallel) else None
    wrapped = inner.get("_orig_mod", inner.get("_fsdp_wrapped_module", wrapped))
    return root if wrapped is None else unwrapped(wrapped)


def name_of(root: Any) -> str:
    return type(unwrapped(root)).__name__


def lowest_data_parallel_rank(root: Any) -> int | None:
    """Of the ranks among which DDP or FSDP averages this model's gradients."""
    for _, module, ddp in _walk(root, "", None, set()):
        if ddp:
            return ddp.lowest_rank
        # These are FSDP's internals, which may move.
        with contextlib.suppress(AttributeError, KeyError, RuntimeError, ValueError):
            if hasattr(type(module), "_get_fsdp_state"):
                return int(module._get_fsdp_state()._fsdp_param_group.mesh_info.mesh.mesh.min())
            if "_fsdp_wrapped_module" in _table(module, "_modules"):
                return int(min(dist.get_process_group_ranks(module.process_group)))
    return None


def is_only_a_shard(tensor: Any) -> bool:
    """A DTensor of which no other rank can hold the same part."""
    if not _is_distributed(tensor):
        return False
    mesh = tensor.device_mesh
    return mesh.size() == dist.get_world_size() and not _replicated_dimensions(tensor)


def lowest_replica_on_mesh(tensor: Any) -> int | None:
    copied = _replicated_dimensions(tensor) if _is_distributed(tensor) else []
    if not copied or not (coordinates := tensor.device_mesh.get_coordinate()):
        return None
    index = tuple(slice(None) if axis in copied else at for axis, at in enumerate(coordinates))
    return int(tensor.device_mesh.mesh[index].min())


def _is_distributed(tensor: Any) -> bool:
    return hasattr(tensor, "_local_tensor") and hasattr(tensor, "placements")


def _replicated_dimensions(tensor: Any) -> list[int]:
    return [
        axis
        for axis, placement in enumerate(tensor.placements)
        if placement.is_replicate() and tensor.device_mesh.size(axis) > 1
    ]


class _Ddp(NamedTuple):
    lowest_rank: int
    ignored: set[int]


def _lowest_in_ddp(ddp: _Ddp, tensor: Any) -> int | None:
    return None if id(tensor) in ddp.ignored else ddp.lowest_rank


def _ddp_of(wrapper: Any) -> _Ddp | None:
    try:
        ranks = dist.get_process_group_ranks(wrapper.process_group)
        held = [*wrapper.module.named_parameters(), *wrapper.module.named_buffers()]
        ignored = {id(tensor) for name, tensor in held if name in wrapper.parameters_to_ignore}
    except (AttributeError, KeyError, RuntimeError, ValueError):  # half built, or its group is gone
        return None
    return _Ddp(min(ranks), ignored)


def _walk(
    module: Any, prefix: str, ddp: _Ddp | None, seen: set[int]
) -> Iterator[tuple[str, Any, _Ddp | None]]:
    seen.add(id(module))
    yield prefix, module, ddp
    wraps = isinstance(module, DistributedDataParallel)
    inner_ddp = _ddp_of(module) if wraps else ddp
    for name, child in _table(module, "_modules").items():
        if child is not None and id(child) not in seen:
            yield from _walk(child, prefix if wraps else f"{prefix}{name}.", inner_ddp, seen)


def _table(module: Any, name: str) -> dict[str, Any]:
    # Not through the module's methods: it may be half built, or the job may have overridden them.
    return dict(vars(module).get(name, {}).items())
