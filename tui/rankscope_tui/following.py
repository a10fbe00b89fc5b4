"""Reads the input, and reads it again while the job runs or when it starts anew."""

import functools
import time
from collections.abc import Awaitable, Callable

from textual.dom import DOMNode
from textual.timer import Timer

from rankscope.core.errors import RankscopeError
from rankscope_tui.background import in_background, start
from rankscope_tui.reading import NoDumpYet, Progress, Reading, Source

SHORTEST_PAUSE_S = 1.0
PAUSE_PER_LOAD = 12
"""With the source's analyses, a tenth of one core: the job may be running on this host."""


class Follower:
    def __init__(
        self,
        owner: DOMNode,
        source: Source,
        progress: Progress,
        deliver: Callable[[Reading | RankscopeError], Awaitable[None]],
    ) -> None:
        self.attempt: int | None = None
        self.is_paused = False
        self._owner, self._source = owner, source
        self._progress, self._deliver = progress, deliver
        self._expects_more = self._has_read = False
        self._dump_names = frozenset[str]()
        self._timer: Timer | None = None

    def read_now(self, *, in_haste: bool = False) -> None:
        self._cancel_timer()
        start(self._owner, functools.partial(self._read, in_haste), replacing="load")

    def pause(self) -> None:
        self.is_paused = True
        self._cancel_timer()

    def resume(self) -> None:
        self.is_paused = False
        self.read_now()

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.stop()

    def _load(self, in_haste: bool) -> Reading:
        self._dump_names = self._source.dump_names()
        return self._source.read(self._progress, self.attempt, in_haste)

    async def _read(self, in_haste: bool) -> None:
        cpu_before, is_first = time.process_time(), not self._has_read
        try:
            reading = await in_background(functools.partial(self._load, in_haste))
        except RankscopeError as error:
            self._expects_more |= isinstance(error, NoDumpYet)
            await self._deliver(error)
        else:
            self._expects_more, self._has_read = reading.is_live, True
            cpu_before += reading.analysis_s
            if not self.is_paused:
                await self._deliver(reading)
        if self._source.can_reload and not self.is_paused:
            cost = 0 if is_first else time.process_time() - cpu_before  # the first also imports
            self._wait(max(SHORTEST_PAUSE_S, PAUSE_PER_LOAD * cost))

    def _wait(self, seconds: float) -> None:
        self._timer = self._owner.set_timer(seconds, self._look_again)

    def _look_again(self) -> None:
        if self._expects_more:
            self.read_now(in_haste=True)
        else:
            start(self._owner, self._read_if_restarted, replacing="load")

    async def _read_if_restarted(self) -> None:
        began = time.monotonic()
        if await in_background(self._source.dump_names) - self._dump_names:
            await self._read(in_haste=False)
        else:
            self._wait(max(2 * SHORTEST_PAUSE_S, PAUSE_PER_LOAD * (time.monotonic() - began)))
