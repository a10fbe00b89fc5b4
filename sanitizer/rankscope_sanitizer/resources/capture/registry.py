"""Counts the open resources of each creating stack, in place in the dump.

Nothing hooks the many ways of closing: a sweep asks each resource whether it is still open.
"""

import collections
import os
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from rankscope.core.capture.rings import RecordRing
from rankscope_sanitizer.memory.capture.tracks import Tracks
from rankscope_sanitizer.resources.kinds import ResourceKind

if TYPE_CHECKING:
    from rankscope.core.capture.session import Session

_COLUMNS = (
    "open:i8,implicit:i8,key:i4,kind:i4,stack:stack,example:string,first_step:i4,last_step:i4"
)
_FEWEST_TO_SWEEP = 256


@dataclass(eq=False)
class Site:
    kind: ResourceKind
    stack: int
    first_step: int
    last_step: int
    example: str = ""
    """The name of one that was left. It is set once, since names take room in the dump."""
    open: int = 0
    implicit: int = 0
    """How many were cleaned up only by a finalizer."""
    key: int = 0
    row: int = 0
    """0 until it has something to show."""


class _Resource(NamedTuple):
    site: Site
    is_open: Callable[[], bool]
    name: str


class Registry:
    """One for each dump. Any thread and any finalizer may call it."""

    def __init__(self, session: "Session") -> None:
        self._session, self._recorder = session, session.recorder
        self._ring = RecordRing(session.recorder, "resources", _COLUMNS, 1 << 11, kept=True)
        self._tracks = Tracks(session.recorder, "resource_tracks", "key:i4", most=32)
        self._sites: dict[tuple[ResourceKind, int], Site] = {}
        self._open: dict[Hashable, _Resource] = {}
        self._counted: set[Site] = set()
        self._sweep_at = _FEWEST_TO_SWEEP
        self._sweeping = threading.Lock()

    def opened(
        self, kind: ResourceKind, key: Hashable, is_open: Callable[[], bool], name: str
    ) -> None:
        """`is_open` must not keep the resource alive."""
        stack, step = self._recorder.stack(), self._recorder.step
        site = self._sites.get((kind, stack))
        if site is None:
            site = Site(kind, stack, step, step, key=len(self._sites) + 1)
            self._sites[kind, stack] = site
        site.last_step = step
        self._open[key] = _Resource(site, is_open, name[:200])
        if len(self._open) >= self._sweep_at:
            self.sweep()

    def opened_descriptor(self, kind: ResourceKind, descriptor: int, name: str) -> None:
        identity = _identity(descriptor)
        if identity and descriptor > 2 and name != os.devnull:
            self.opened(kind, descriptor, lambda: _identity(descriptor) == identity, name)

    def finalized(self, key: Hashable) -> None:
        if entry := self._open.pop(key, None):
            entry.site.implicit += 1
            entry.site.example = entry.site.example or entry.name
            self._write(entry.site)

    def sweep(self, turn: int = 0) -> None:
        """With a turn, the counts also go into the history."""
        if not self._sweeping.acquire(blocking=False):
            return
        try:
            counts: collections.Counter[Site] = collections.Counter()
            for key, entry in self._open.copy().items():
                if entry.is_open():
                    counts[entry.site] += 1
                    entry.site.example = entry.site.example or entry.name
                elif self._open.get(key) is entry:
                    self._open.pop(key, None)
            for site in self._counted | counts.keys():
                if site.open != counts[site]:
                    site.open = counts[site]
                    self._write(site)
            self._counted = set(counts)
            self._sweep_at = max(_FEWEST_TO_SWEEP, 2 * len(self._open))
            if turn:
                self._tracks.record_levels(turn, {site.key: site.open for site in counts})
        finally:
            self._sweeping.release()

    def _write(self, site: Site) -> None:
        what = site.key, site.kind, site.stack, self._session.intern(site.example)
        row = site.open, site.implicit, *what, site.first_step, site.last_step
        if site.row:
            self._ring.replace(site.row, *row)
        else:
            site.row = self._ring.push(*row)


def _identity(descriptor: int) -> tuple[int, int] | None:
    try:
        status = os.fstat(descriptor)
    except OSError:
        return None
    return status.st_dev, status.st_ino
