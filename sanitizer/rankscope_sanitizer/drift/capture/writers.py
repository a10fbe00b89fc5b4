"""Logs which lines write in place between the checks of a series, whenever that changes."""

import collections
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from rankscope._native import values
from rankscope_sanitizer.drift.capture.drift_log import DriftLog
from rankscope_sanitizer.drift.records import Target
from rankscope_sanitizer.tap.extent import Extent
from rankscope_sanitizer.tap.operators import OPERATORS
from rankscope_sanitizer.tap.tensors import extent_of, local_part

Site = tuple[int, int]
"""A stack and an operator's number."""

SCHEDULER, OPTIMIZER_STEP, OPTIMIZER_LOAD = -1, -2, -3
"""In place of an operator's number."""
_STEPS = {
    SCHEDULER: ("a scheduler's step", Target.OPTIMIZER),
    OPTIMIZER_STEP: ("the optimizer's step", Target.TENSOR),
    OPTIMIZER_LOAD: ("load_state_dict", Target.OPTIMIZER),
}
_NAMES_FOR_PEOPLE = {"_has_compatible_shallow_copy_type": "`.data =`"}


class Hit(NamedTuple):
    target: Target
    first_slot: int = 0
    last_slot: int = 0


class Targets:
    """Tells what lies at the addresses that a line wrote to."""

    def __init__(self, tensors: Iterable[tuple[Target, int, Any]]) -> None:
        self._in_storage: dict[int, list[tuple[Target, int, Extent]]] = {}
        for target, slot, tensor in tensors:
            if extent := extent_of(local_part(tensor)):
                self._in_storage.setdefault(extent.storage, []).append((target, slot, extent))

    def hit_by(self, site: Site) -> Hit:
        if site[1] in _STEPS:
            return Hit(_STEPS[site[1]][1], 0, 0xFFFFFFFF)
        hits = [
            (target, slot)
            for storage, start, end in set(values.written_by(*site))
            for target, slot, extent in self._in_storage.get(storage, ())
            if start < extent.end and extent.start < end
        ]
        best = min((target for target, _ in hits), default=Target.OTHER)
        slots = [slot for target, slot in hits if target is best] or [0]
        return Hit(best, min(slots), max(slots))


class Writers:
    def __init__(self, log: DriftLog, series: int, intern: Callable[[str], int]) -> None:
        self._log = log
        self._series = series
        self._intern = intern
        self._calls: collections.Counter[Site] = collections.Counter()
        self._hits: dict[Site, Hit] = {}
        self._logged: dict[Site, tuple[int, Hit]] = {}
        self._ever_logged: set[tuple[Site, Target]] = set()

    def count(self, calls: dict[Site, int], targets: Callable[[], Targets]) -> None:
        """The sites were just taken from the native side, which still has their writes."""
        self._calls.update(calls)
        if fresh := [site for site in calls if site not in self._hits]:
            found = targets()
            self._hits.update({site: found.hit_by(site) for site in fresh})

    def write(self, check: int, step: int) -> None:
        for site in [site for site in self._hits if site not in self._calls]:
            del self._hits[site]  # when it comes back, it may write to something else
            if (logged := self._logged.pop(site, None)) and logged[1].target is not Target.OTHER:
                self._push(check, step, site, 0, logged[1])
        for site, calls in self._calls.items():
            hit = self._hits[site]
            if self._logged.get(site) != (calls, hit):
                self._logged[site] = calls, hit
                # Lines that write elsewhere are many, and matter only at their first appearance.
                is_news = check and (site, hit.target) not in self._ever_logged
                if hit.target is not Target.OTHER or is_news:
                    self._push(check, step, site, calls, hit)
                self._ever_logged.add((site, hit.target))
        self._calls.clear()

    def _push(self, check: int, step: int, site: Site, calls: int, hit: Hit) -> None:
        is_repeat = (site, hit.target) in self._ever_logged
        name = _STEPS[site[1]][0] if site[1] in _STEPS else OPERATORS[site[1]].name
        operator = self._intern(_NAMES_FOR_PEOPLE.get(name, name))
        # The many lines that initialise a model stop at once, and must not wrap the other ring.
        ring = self._log.writers if is_repeat and check > 1 else self._log.new_writers
        ring.push(
            check, step, site[0], operator, min(calls, 0xFFFFFFFF), hit.first_slot, hit.last_slot,
            self._series, hit.target, ring is self._log.writers,
        )  # fmt: skip
