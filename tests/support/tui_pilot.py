"""Drives the terminal UI without a terminal."""

import asyncio
import contextlib
import os

from textual import events

from rankscope.commands.tui import export_here
from rankscope.headline import headline
from rankscope.tui_source import PathSource
from rankscope.verdict import has_error
from rankscope_tui.app import RankscopeApp
from rankscope_tui.reading import Reading


class User:
    def __init__(self, pilot):
        self.pilot = pilot
        self.app = pilot.app

    async def settle(self):
        """Until nothing is left to load, prepare or draw. `Pilot.pause` would poll the CPU."""
        quiet = 0
        while quiet < 2:
            await self.pilot._wait_for_screen()
            busy = [worker for worker in self.app.workers if not worker.is_finished]
            await asyncio.gather(*(worker.wait() for worker in busy), return_exceptions=True)
            screen = self.app.screen
            dirty = screen._dirty_widgets or screen._layout_required or screen._callbacks
            screen._on_timer_update()
            await asyncio.sleep(0)
            queued = any(node.message_queue_size for node in (self.app, *screen.walk_children()))
            quiet = 0 if busy or dirty or queued else quiet + 1

    async def wait_for(self, *texts):
        for _ in range(3000):
            if all(text in self.text for text in texts):
                return
            await asyncio.sleep(0.1)
        raise AssertionError(f"{texts} never appeared:\n{self.text}")

    async def press(self, *keys):
        for key in keys:
            self.app.simulate_key(key)
            await self.settle()

    async def burst(self, *keys):
        """As over a slow link: all keys arrive at once."""
        for key in keys:
            self.app.post_message(events.Key(key, key if len(key) == 1 else None))
        await self.settle()

    async def answer(self, key, text):
        """Opens a prompt and types into it."""
        await self.press(key)
        self.app.screen.query_one("Input").value = text
        await self.press("enter")

    async def click(self, text, times=1):
        """On the first place where the screen shows that text."""
        y, line = next((y, line) for y, line in enumerate(self.lines) if text in line)
        await self.pilot.click(offset=(line.index(text), y), times=times)
        await self.settle()

    @property
    def lines(self):
        return [strip.text.rstrip() for strip in self.app.screen._compositor.render_strips()]

    @property
    def text(self):
        return "\n".join(self.lines) + "\n"

    @property
    def cursor_line(self):
        return next(line for line in self.lines if line.lstrip("│ ").startswith("▶ "))

    @property
    def messages(self):
        return [note.message for note in self.app._notifications]


class FakeSource:
    """`load` takes the progress callback, and returns a run with its findings."""

    can_reload = True

    def __init__(self, load, name="dumps"):
        self._load, self.name = load, name

    def read(self, progress, attempt, in_haste):
        run, findings = self._load(progress)
        return Reading(
            run, findings, headline=None if has_error(findings) else headline(run, findings)
        )

    def dump_names(self):
        return frozenset()


@contextlib.asynccontextmanager
async def opened(load, size=(80, 24), export=export_here, source="dumps"):
    """`load` is a path, a function for `FakeSource`, or a run with its findings."""
    if isinstance(load, os.PathLike):
        source = PathSource([str(load)])
    else:
        source = FakeSource(load if callable(load) else lambda progress: load, source)
    async with RankscopeApp(source, export).run_test(size=size) as pilot:
        user = User(pilot)
        await user.settle()
        yield user
