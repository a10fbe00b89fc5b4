"""The checks of one model."""

import functools
import struct
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch

from rankscope_sanitizer.drift.capture.checksums import Checksums
from rankscope_sanitizer.drift.capture.drift_log import DriftLog
from rankscope_sanitizer.drift.capture.writers import Targets, Writers
from rankscope_sanitizer.drift.records import Kind, Target
from rankscope_sanitizer.tap import models
from rankscope_sanitizer.tap.tensors import Arrivals, local_part

if TYPE_CHECKING:
    from rankscope.core.capture.session import Session

_SETTINGS = ("lr", "weight_decay", "momentum")
_MOST_SETTING_GROUPS = 4

Slot = tuple[int, Kind, Callable[[], Any]]
ReducedOver = Callable[[Any], int | None]
"""The lowest rank of the group over which this gradient was all-reduced, if it was."""


class Series:
    """It holds no tensor, not even weakly, which would stop `swap_tensors`."""

    def __init__(self, session: "Session", name: str, root: Any = None) -> None:
        self._session = session
        self._log = log = session.kept(DriftLog)
        self._number = log.series_named.total()
        log.series_named[name] += 1
        self._name = name if log.series_named[name] == 1 else f"{name}#{log.series_named[name]}"
        self._root = None if root is None else weakref.ref(root)
        self._slot_count = self._checks = 0
        self.is_in_ddp = False
        self._tensors: list[Slot] = []
        self._named: dict[tuple[Kind, str], int] = {}
        self._newcomers: list[tuple[str, Kind, Callable[[], Any], int | None]] = []
        self._leader: Callable[[], Any] = lambda: None
        self._stepped_since: weakref.WeakSet[Any] = weakref.WeakSet()
        self.writers = Writers(log, self._number, functools.cache(session.intern))
        self.look_for_members()

    def is_of(self, root: Any) -> bool:
        return self._root is not None and self._root() is root

    @property
    def is_gone(self) -> bool:
        return (self._root or self._leader)() is None

    def look_for_members(self) -> None:
        if self._root and (root := self._root()) is not None:
            for member in models.members_of(root):
                self.is_in_ddp |= member.lowest_replica is not None
                if not member.is_statistic:
                    kind = Kind.BUFFER if member.is_buffer else Kind.PARAMETER
                    self.add(member.name, kind, member.tensor, member.lowest_replica)

    def add(self, name: str, kind: Kind, fetch: Callable[[], Any], lowest: int | None) -> None:
        self._newcomers.append((name, kind, fetch, lowest))

    def is_due_at(self, optimizer: Any) -> bool:
        """One optimizer sets the pace. Another takes over once it has stepped twice alone."""
        leader = self._leader()
        if leader is None or leader is optimizer or optimizer in self._stepped_since:
            self._leader = weakref.ref(optimizer)
            self._stepped_since.clear()
            return True
        self._stepped_since.add(optimizer)
        return False

    def give_slots(self, reduced_over: ReducedOver) -> None:
        for name, kind, fetch, lowest in self._newcomers:
            tensor = fetch()
            is_new = tensor is not None and (kind, name) not in self._named
            if not is_new or torch.nn.parameter.is_lazy(tensor) or models.is_only_a_shard(tensor):
                continue
            if lowest is None:
                lowest = models.lowest_replica_on_mesh(tensor)
            if lowest is None and kind is Kind.PARAMETER and tensor.grad is not None:
                lowest = reduced_over(tensor.grad)
            signature = (
                f"{str(tensor.dtype).removeprefix('torch.')}{list(local_part(tensor).shape)}"
            )
            self._tensors.append((self._slot(kind, name, signature, lowest), kind, fetch))
            if kind is Kind.PARAMETER:
                self._slot(Kind.GRADIENT, name)
        self._newcomers.clear()

    def targets(self) -> Targets:
        return Targets(self._all_targets())

    def check(self, positions: Mapping[str, int], arrivals: Arrivals) -> None:
        step = self._session.recorder.step
        known = {self._slot(Kind.POSITION, lane): count for lane, count in positions.items()}
        known |= {self._slot(Kind.SETTING, name): bits for name, bits in self._settings()}
        sums = Checksums(self._slot_count)
        for slot, number in known.items():
            sums.numbers[slot] = number & 0xFFFFFFFF
        for slot, kind, fetch in self._tensors:
            if (tensor := fetch()) is not None:
                sums.add(slot, local_part(tensor))
                if kind is Kind.PARAMETER and tensor.is_leaf and tensor.grad is not None:
                    sums.add(slot + 1, local_part(tensor.grad), is_gradient=True)
        write = functools.partial(self._log.write_check, self._number, self._checks, step)
        sums.send_home(arrivals, write)
        self.writers.write(self._checks, step)
        self._checks += 1

    def _slot(self, kind: Kind, name: str, signature: str = "", lowest: int | None = None) -> int:
        if (kind, name) not in self._named:
            slot = self._named[kind, name] = self._slot_count
            self._slot_count += 1
            shown = f"{self._name}.{name}" if signature else name
            if kind is not Kind.GRADIENT:
                names = self._session.intern(shown), self._session.intern(signature)
                replicas = 0 if lowest is None else lowest + 1
                self._log.slots.push(self._number, slot, *names, replicas, kind)
        return self._named[kind, name]

    def _settings(self) -> Iterator[tuple[str, int]]:
        leader = self._leader()
        groups = [] if leader is None else leader.param_groups[:_MOST_SETTING_GROUPS]
        for index, group in enumerate(groups):
            for name in _SETTINGS:
                if isinstance(value := group.get(name), int | float) and abs(value) < 1e38:
                    bits = struct.unpack("I", struct.pack("f", value))[0]
                    yield f"{name} of parameter group {index}", ~bits

    def _all_targets(self) -> Iterator[tuple[Target, int, Any]]:
        leader = self._leader()
        states = getattr(leader, "state", {})
        for slot, kind, fetch in self._tensors:
            if (tensor := fetch()) is None:
                continue
            yield Target.TENSOR, slot, tensor
            if kind is Kind.PARAMETER and tensor.is_leaf:
                if tensor.grad is not None:
                    yield Target.GRADIENT, slot, tensor.grad
                state = states.get(tensor)
                held = state.values() if isinstance(state, dict) else ()
                yield from ((Target.OPTIMIZER, slot, one) for one in held if torch.is_tensor(one))
