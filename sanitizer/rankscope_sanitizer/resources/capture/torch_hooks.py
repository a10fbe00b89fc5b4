"""Enters torch's shared storages, process groups and `Work` in the registry."""

import sys
import weakref
from typing import Any

from rankscope.core.capture.source import Source
from rankscope_sanitizer.resources.capture.registry import Registry
from rankscope_sanitizer.resources.kinds import ResourceKind
from rankscope_sanitizer.tap.hooks import add_attribute, observe_method, observed
from rankscope_sanitizer.tap.work_waits import Issued, OpenWork, Outcome, watch_work


class TorchHooks:
    def __init__(self, source: Source, registry: Registry) -> None:
        self._source, self._registry = source, registry
        self._groups: weakref.WeakSet[Any] = weakref.WeakSet()

    def install(self) -> None:
        torch: Any = sys.modules["torch"]
        source, storage = self._source, torch.UntypedStorage
        observe_method(source, storage, "_share_fd_cpu_", lambda _, made: self._storage(made))
        # This is how the batches of DataLoader workers arrive.
        received = observed(source, storage._new_shared_fd_cpu, self._storage)
        add_attribute(source, storage, "_new_shared_fd_cpu", staticmethod(received))
        if torch.distributed.is_available():
            self._world = torch.distributed.distributed_c10d._world
            self._groups.update(self._world.pg_map)
            source.subscribe(source.session.group_created, self._group_created)
            watch_work(source, self._work_issued, self._work_settled)

    def _storage(self, storage: Any, *_: object) -> None:
        self._registry.opened_descriptor(ResourceKind.SHARED_MEMORY, storage._get_shared_fd(), "")

    def _group_created(self, _: None) -> None:
        for group in list(self._world.pg_map):
            if group not in self._groups:
                self._groups.add(group)
                self._enter_group(weakref.ref(group))

    def _enter_group(self, group: "weakref.ref[Any]") -> None:
        self._registry.opened(
            ResourceKind.PROCESS_GROUP, object(), lambda: group() in self._world.pg_map, ""
        )

    def _work_issued(self, issued: Issued) -> None:
        work = issued.work
        self._registry.opened(
            ResourceKind.WORK, work, lambda: work.outcome is None, work.op.name.lower()
        )

    def _work_settled(self, work: OpenWork) -> None:
        if work.outcome is Outcome.DROPPED:
            self._registry.finalized(work)
