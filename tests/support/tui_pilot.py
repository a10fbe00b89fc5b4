"""Drives the terminal UI without a terminal."""

import asyncio
import contextlib

from textual import events

from rankscope.commands.tui import export_here
from rankscope_tui.app import RankscopeApp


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

    async def wait_for(self, text):
        for _ in range(3000):
            if text in self.text:
                return
            await asyncio.sleep(0.05)
        raise AssertionError(f"{text!r} never appeared:\n{self.text}")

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
        return [one.message for one in self.app._notifications]


@contextlib.asynccontextmanager
async def opened(load, size=(80, 24), export=export_here, source="dumps"):
    """`load` is a loader, or a run with its findings."""
    loader = load if callable(load) else lambda progress: load
    async with RankscopeApp(loader, export, source).run_test(size=size) as pilot:
        user = User(pilot)
        await user.settle()
        yield user
