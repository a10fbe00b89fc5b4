"""Gives each process group an id in the dump, and learns from them which rank this process is."""

import collections
import contextlib
import os
import threading
import weakref
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rankscope.core.capture import membership

if TYPE_CHECKING:
    from rankscope.core.capture.session import Session

_ATTEMPT_KEY = "rankscope/attempt"
# Rank 0 has published by then, so what a store kept from an earlier attempt is not mistaken for it.
_READ_ATTEMPT_AT_CALLS = (2, 16, 128)


@dataclass(slots=True)
class KnownGroup:
    ids: dict[str, int]
    """By device type. With one backend for each, "cpu" and "cuda" are separate sequences."""
    only_id: int
    """0 if there are several."""
    members: tuple[int, ...]
    staged_on_host: frozenset[str]
    """Device types whose tensors the backend copies to the host, where the call then runs."""
    calls: int = 0
    awaits_attempt_id: bool = False


class Groups:
    """One for each dump: get it with `session.kept(Groups)`."""

    def __init__(self, session: "Session") -> None:
        from rankscope._native import capture

        self.log = capture.CollectiveLog.create(session.recorder)
        self.known: weakref.WeakKeyDictionary[Any, KnownGroup] = weakref.WeakKeyDictionary()
        self._session = session
        self._generations: collections.Counter[object] = collections.Counter()
        self._foreign: dict[object, KnownGroup] = {}

    def rejoin(self) -> None:
        """Notes how far each group has come while nothing was being recorded."""
        for group, known in list(self.known.items()):
            self._join(group, known)
        self.discover()

    def discover(self) -> None:
        for group in list(_world().pg_group_ranks):
            if group not in self.known and hasattr(group, "group_name"):
                self.add(group)

    def add(self, group: Any) -> KnownGroup:
        ranks = _world().pg_group_ranks.get(group)
        if ranks is None:
            # Made by hand, or destroyed. Its members are unknown and its Python object may change.
            key = (group.group_name, group.size(), group.rank())
            if key not in self._foreign:
                self._foreign[key] = self._register(group, ())
            return self._foreign[key]
        known = self.known[group] = self._register(group, tuple(sorted(ranks, key=ranks.get)))
        self._join(group, known)
        if group is _world().default_pg:
            known.awaits_attempt_id = group.rank() != 0
            self._become_member(group)
        return known

    def count_call_in_world(self, known: KnownGroup) -> None:
        known.calls += 1
        if known.calls in _READ_ATTEMPT_AT_CALLS:
            known.awaits_attempt_id = known.calls != _READ_ATTEMPT_AT_CALLS[-1]
            with contextlib.suppress(RuntimeError, ValueError, AttributeError):
                if not self._session.process.get("attempt"):
                    store = _store_of_our_own()
                    if store.check([_ATTEMPT_KEY]):
                        self._session.describe(attempt=store.get(_ATTEMPT_KEY).decode())
                        known.awaits_attempt_id = False

    def add_lane(self, group: Any, lane: str) -> int:
        """A sequence of its own, for calls that no backend of the group carries out."""
        known = self.known.get(group) or self.add(group)
        return self._describe(group, f"{group.group_name}/{lane}", known.members)

    def _describe(self, group: Any, name: str, members: tuple[int, ...]) -> int:
        number = self.log.add_group()
        self._session.note(
            "group",
            keep=True,
            id=number,
            name=name,
            members=_compact(members),
            generation=self._generations[name, members],
            description=getattr(group, "group_desc", ""),
        )
        self._generations[name, members] += 1
        return number

    def _register(self, group: Any, members: tuple[int, ...]) -> KnownGroup:
        name, backends = group.group_name, _backends(group)
        if len({id(backend) for backend in backends.values()}) > 1:
            ids = {lane: self._describe(group, f"{name}/{lane}", members) for lane in backends}
        else:
            ids = {"": self._describe(group, name, members)}
        staged = frozenset(lane for lane, backend in backends.items() if _runs_on_host(backend))
        return KnownGroup(ids, ids.get("", 0), members, staged)

    def _join(self, group: Any, known: KnownGroup) -> None:
        for lane, number in known.ids.items():
            with contextlib.suppress(RuntimeError, AttributeError):  # not every backend counts
                counter = _backends(group)[lane] if lane else group
                self.log.join_group(number, counter._get_sequence_number_for_group())

    def _become_member(self, group: Any) -> None:
        session = self._session
        membership.joined(session, group.rank(), group.size(), _c10d()._get_default_store())
        if group.rank() == 0:
            attempt = os.urandom(8).hex()
            with contextlib.suppress(RuntimeError, ValueError, AttributeError):
                _store_of_our_own().set(_ATTEMPT_KEY, attempt)
                session.describe(attempt=attempt)


def _c10d() -> Any:
    from torch.distributed import distributed_c10d

    return distributed_c10d


def _store_of_our_own() -> Any:
    """A thread that waits at the store holds its connection. An older torch cannot make another."""
    store = _c10d()._get_default_store()
    return store if threading.active_count() == 1 else store.clone()


def _world() -> Any:
    return _c10d()._world


def _backends(group: Any) -> dict[str, Any]:
    try:
        return {device.type: group._get_backend(device) for device in group._device_types}
    except (RuntimeError, AttributeError):
        return {}


def _runs_on_host(backend: Any) -> bool:
    try:
        return backend.name() in ("gloo", "mpi")
    except (RuntimeError, AttributeError):  # one written in Python need not have a name
        return False


def _compact(members: tuple[int, ...]) -> object:
    """Most groups are ranges, and a list of 16,000 ranks in each of 16,000 dumps adds up."""
    if len(members) > 2:
        start, stop, step = members[0], members[-1] + 1, members[1] - members[0]
        if step > 0 and members == tuple(range(start, stop, step)):
            return {"range": [start, stop, step]}
    return members
