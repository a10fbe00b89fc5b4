"""Counts the bytes of weights, gradients and optimizer state, and of saved activations."""

import collections
import itertools
import sys
import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import astuple, dataclass
from typing import TYPE_CHECKING, Any

from rankscope.core.capture.module_paths import ModulePaths
from rankscope.core.model.memory_roles import Role
from rankscope_sanitizer.memory.capture.latest_rows import LatestRows
from rankscope_sanitizer.memory.capture.storages import (
    HOST_DEVICE,
    GraphWalk,
    Storage,
    storages_in,
)

if TYPE_CHECKING:
    from rankscope._native.allocations import Ledger
    from rankscope.core.capture.session import Session

_COLUMNS = "bytes:i8,blocks:i8,peak_bytes:i8,unseen_bytes:i8,stack:stack,device:i4,role:u1,step:i4"
_MOST_NODES = 100_000
_WEIGHTS_TO_ASK = 32
_SCALAR_BYTES = 64  # as in native/allocations/ledger.h, which does not see these either


@dataclass
class _Amounts:
    bytes: int = 0
    blocks: int = 0
    peak_bytes: int = 0
    unseen_bytes: int = 0


_Tally = collections.defaultdict[tuple[int, int, Role], _Amounts]
"""By stack, device and role."""


class Census:
    """One for each dump. It keeps no model or optimizer alive."""

    def __init__(self, session: "Session") -> None:
        self._torch: Any = sys.modules["torch"]
        self._recorder = session.recorder
        self._paths = session.kept(ModulePaths)
        # By id, since an optimizer may define its own equality.
        self.optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._state_rows = LatestRows(session.recorder, "roles/state", _COLUMNS, 1024)
        self._saved_rows = LatestRows(session.recorder, "roles/saved", _COLUMNS, 1024)

    def count_state(self, ledger: "Ledger | None", allocated: Mapping[int, int]) -> set[Any]:
        """`allocated` are the bytes now in use on each device. Returns the devices of the model."""
        tally = _Tally(_Amounts)
        rest, devices = dict(allocated), set()
        with self._torch._C.DisableTorchFunction():
            state = self._state()
        for storage, role in state.items():
            device = storage.device_number
            if device == HOST_DEVICE:
                _count_on_host(tally, ledger, storage, role)
            else:
                devices.add(storage.device)
                _count(tally[0, device, role], storage)
                rest[device] = rest.get(device, 0) - storage.bytes
        for device, size in rest.items():
            tally[0, device, Role.OTHER].bytes = max(size, 0)
        self._write(self._state_rows, tally)
        return devices

    def count_saved(self, roots: Iterable[Any]) -> None:
        """A device does not say who allocated what, but a node knows its forward operator."""
        from rankscope._native import operators

        tally, walk = _Tally(_Amounts), GraphWalk()
        with self._torch._C.DisableTorchFunction():
            counted = set(self._state())
            nodes = itertools.islice(walk.new_nodes(roots), _MOST_NODES)
            # The first node to save a tensor is the nearest to the line that made it.
            for node in sorted(nodes, key=lambda node: node._sequence_nr()):
                for storage in storages_in(list(walk.saved_by(node))):
                    if storage.device_number != HOST_DEVICE and storage not in counted:
                        counted.add(storage)
                        stack = operators.stack_of_node(node._sequence_nr())
                        _count(tally[stack, storage.device_number, Role.ACTIVATIONS], storage)
        self._write(self._saved_rows, tally)

    def has_gradients(self) -> bool:
        with self._torch._C.DisableTorchFunction():
            weights = itertools.islice(self._trained_weights(), _WEIGHTS_TO_ASK)
            return any(_gradient_of(weight) is not None for weight in weights)

    def _state(self) -> dict[Storage, Role]:
        weights = list(self._trained_weights())
        for module in self._paths.modules():
            for kind in ("_parameters", "_buffers"):
                weights += vars(module).get(kind, {}).values()
        states = [vars(optimizer).get("state") for optimizer in self.optimizers.values()]
        roles: dict[Storage, Role] = {}
        for role, values in (
            (Role.WEIGHTS, weights),
            (Role.GRADIENTS, map(_gradient_of, weights)),
            (Role.OPTIMIZER_STATE, states),
        ):
            for value in values:
                for storage in storages_in(value, depth=4):
                    roles.setdefault(storage, role)
        return roles

    def _trained_weights(self) -> Iterator[Any]:
        for optimizer in list(self.optimizers.values()):
            for group in vars(optimizer).get("param_groups", ()):
                yield from group["params"]

    def _write(self, rows: LatestRows, tally: _Tally) -> None:
        counts = [(*astuple(amounts), *key, self._recorder.step) for key, amounts in tally.items()]
        rows.write(sorted(counts, key=lambda row: -(row[0] + row[3])))


def _count_on_host(tally: _Tally, ledger: "Ledger | None", storage: Storage, role: Role) -> None:
    block = ledger.look_up(storage.address) if ledger else None
    if block:
        stack, was_at_peak = block
        amounts = tally[stack, HOST_DEVICE, role]
        _count(amounts, storage)
        amounts.peak_bytes += storage.bytes * was_at_peak
    elif storage.bytes > _SCALAR_BYTES:  # made before the recording, or mapped from a file
        tally[0, HOST_DEVICE, role].unseen_bytes += storage.bytes


def _count(amounts: _Amounts, storage: Storage) -> None:
    amounts.bytes += storage.bytes
    amounts.blocks += 1


def _gradient_of(weight: Any) -> object:
    # Asking any other tensor for its gradient prints a warning.
    return weight.grad if getattr(weight, "is_leaf", False) else None
