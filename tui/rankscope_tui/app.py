"""The app: it loads, follows a running job, and switches between the screens."""

import bisect
import functools
import importlib
import os
import time
from collections.abc import Callable
from typing import Any, ClassVar

from rich.text import Text
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Container
from textual.notifications import SeverityLevel
from textual.timer import Timer

from rankscope.core.errors import RankscopeError
from rankscope.core.model.finding import Finding
from rankscope.core.text import name_ranks, printable, rank_ranges
from rankscope_tui import key_lists, looks
from rankscope_tui.background import in_background, start
from rankscope_tui.rank_lists import parse_ranks
from rankscope_tui.reading import Excerpt, Exporter, Loader, Place, Reading
from rankscope_tui.views.base import Open, View
from rankscope_tui.widgets.key_bar import KeyBar
from rankscope_tui.widgets.loading import Loading
from rankscope_tui.widgets.tab_bar import TABS, TabBar

_TAB_OF = {"flame": "stacks", "waiting": "timeline"}
_SHORTEST_PAUSE_S = 2.0
_PAUSE_PER_LOAD = 9
"""Following takes a tenth of one core at most: the job may be running on this host."""


class RankscopeApp(App[RankscopeError]):
    """`run` returns the error if the input cannot be read."""

    TITLE = "rankscope"
    ENABLE_COMMAND_PALETTE = False
    AUTO_FOCUS = "Lines, Input"
    BINDINGS: ClassVar[list[BindingType]] = [
        *(Binding(str(key), f"open('{tab}')", show=False) for key, tab in enumerate(TABS, 1)),
        Binding("escape", "back", show=False),
        Binding("left_square_bracket", "step_rank(-1)", show=False),
        Binding("right_square_bracket", "step_rank(1)", show=False),
        # With priority the prompt opens before the next key is routed, so no typing is lost.
        Binding("r", "choose_ranks", show=False, priority=True),
        Binding("slash", "search", "Search", priority=True),
        Binding("n", "search_on(1)", show=False),
        Binding("N", "search_on(-1)", show=False),
        Binding("e", "export", "Export"),
        Binding("p", "pause", show=False),
        Binding("ctrl+r", "read_again", show=False),
        Binding("t", "switch_theme", show=False),
        Binding("question_mark", "keys", "Keys"),
        Binding("q,ctrl+c", "quit", "Quit"),
    ]

    def __init__(
        self, load: Loader, export: Exporter, source: str = "", *, can_reload: bool = True
    ) -> None:
        super().__init__(ansi_color=True if "NO_COLOR" in os.environ else None)
        self.ansi_theme_dark, self.ansi_theme_light = looks.DARK, looks.LIGHT
        self.reading: Reading | None = None
        self.place = Place()
        self.view_name = TABS[0]
        self._load, self._export = load, export
        self._source, self._can_reload = source, can_reload
        self._views: dict[str, View[Any]] = {}
        self._came_from: list[str] = []
        self._needle = ""
        self._paused = self._reload_failed = False
        self._next_load: Timer | None = None
        self._tabs, self._body, self._loading_screen = TabBar(), Container(), Loading(source)

    @property
    def view(self) -> View[Any]:
        return self._views[self.view_name]

    def compose(self) -> ComposeResult:
        yield self._tabs
        with self._body:
            yield self._loading_screen
        yield KeyBar()

    def on_mount(self) -> None:
        if self.no_color:
            self.theme = "ansi-dark"
        elif os.environ.get("COLORFGBG", "").endswith((";7", ";15")) and self.current_theme.dark:
            self.theme = "textual-light"
        self._update_tabs()
        self.reload()

    def reload(self) -> None:
        if self._next_load:
            self._next_load.stop()
        start(self, self._read, replacing="load")

    async def _read(self) -> None:
        began, cpu_before, is_first = time.monotonic(), time.process_time(), self.reading is None
        try:
            reading = await in_background(lambda: Reading(*self._load(self._loading_screen.report)))
        except RankscopeError as error:
            if self.reading is None:
                self.exit(error)
                return
            if not self._reload_failed:
                self._tell(f"Cannot read the job again: {error}", "warning")
            self._reload_failed = True
        else:
            self._reload_failed = False
            await self._accept(reading)
        if self._is_following and not self._paused:
            # On a busy host a reading lasts far longer than it computes. The first also imports.
            cost = 0 if is_first else time.process_time() - cpu_before
            pause = max(_SHORTEST_PAUSE_S, time.monotonic() - began, _PAUSE_PER_LOAD * cost)
            self._next_load = self.set_timer(pause, self.reload)
        self._update_tabs()

    async def _accept(self, reading: Reading) -> None:
        before = self.reading
        if before and self._paused:
            return
        self.reading = reading
        if before is None or self.place.rank not in reading.run.ranks:
            candidates = [*reading.roles, *reading.numbers]
            self.place.rank = next((one for one in candidates if one in reading.run.ranks), 0)
        if before is None:
            await self._loading_screen.remove()
            await self._show(self.view_name)
            return
        known = {(one.kind, one.culprits) for one in before.findings}
        for one in reading.findings if self.view_name != "verdict" else ():
            if one.severity == "error" and (one.kind, one.culprits) not in known:
                self._tell(f"New {one.kind}: {one.summary}. Press 1.", "error")
        self.view.update(reading)
        await self.view.settled()  # its cost counts towards the pause

    @property
    def _is_following(self) -> bool:
        return self._can_reload and self.reading is not None and self.reading.is_live

    async def _show(self, name: str, finding: Finding | None = None) -> None:
        if name not in self._views:
            module = importlib.import_module(f"rankscope_tui.views.{name}")
            view = getattr(module, f"{name.capitalize()}View")(self.place)
            await self._body.mount(view)
            self._views[name] = view
        self.view_name = name
        self.clear_notifications()
        for other, view in self._views.items():
            view.display = other == name
        self.view.take_focus()
        self.view.update(self.reading, finding)
        self._update_tabs()

    def _update_tabs(self) -> None:
        status = Text()
        if self._is_following:
            status = Text("● live", looks.GOOD)
            if self._paused or self._reload_failed:
                status = Text("paused" if self._paused else "! stale", looks.WARNING)
        if self._views and self.view.is_slow:
            status = Text("working", looks.ACCENT)
        source = looks.plain(self._source, looks.MUTED)
        self._tabs.set(_TAB_OF.get(self.view_name, self.view_name), source, status)

    def _tell(self, text: str, severity: SeverityLevel = "information") -> None:
        self.notify(printable(text), severity=severity, markup=False, timeout=8)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        if action in ("search", "choose_ranks") and len(self.screen_stack) > 1:
            return False
        return bool(self._views) or action in ("quit", "switch_theme", "open")

    def on_busy(self) -> None:
        self._update_tabs()

    async def on_tab_bar_picked(self, event: TabBar.Picked) -> None:
        await self.action_open(event.tab)

    async def on_open(self, event: Open) -> None:
        if finding := event.finding:
            ranks = self.view.reading.run.ranks
            named = (*finding.culprits, *finding.suspects, finding._focus.rank)
            present = (one for one in named if one is not None and one in ranks)
            self.place.rank = next(present, self.place.rank)
        await self.action_open(event.view, finding)

    async def action_open(self, name: str, finding: Finding | None = None) -> None:
        if not self._views:
            self.view_name = name
            self._update_tabs()
        elif name != self.view_name:
            self._came_from.append(self.view_name)
            await self._show(name, finding)

    async def action_back(self) -> None:
        if self._came_from:
            await self._show(self._came_from.pop())

    def action_step_rank(self, direction: int) -> None:
        if self.reading and (numbers := self.reading.numbers):
            position = bisect.bisect_left(numbers, self.place.rank) + direction
            self.place.rank = numbers[position % len(numbers)]
            self.view.update()

    async def _ask(self, label: str, example: str, answered: Callable[[str | None], None]) -> None:
        from rankscope_tui.dialogs.prompt import Prompt

        prompt = Prompt(label, example)
        await self.push_screen(prompt, answered)
        prompt.set_focus(prompt.query_one("Input"))

    async def action_choose_ranks(self) -> None:
        example = f"such as 0-3,7; now {rank_ranges(self.place.chosen) or 'none'}; empty for none"
        await self._ask("Ranks:", example, self._choose_ranks)

    def _choose_ranks(self, text: str | None) -> None:
        if text is None or self.reading is None:
            return
        try:
            self.place.chosen = parse_ranks(text, self.reading.numbers)
        except RankscopeError as error:
            self._tell(str(error), "error")
            return
        if self.place.chosen and self.place.rank not in self.place.chosen:
            self.place.rank = self.place.chosen[0]
        self.view.update()

    async def action_search(self) -> None:
        await self._ask("Search:", "then n for the next match", self._search)

    def _search(self, text: str | None) -> None:
        if text is not None:
            self._needle = text.lower() or self._needle
            self.action_search_on(0 if text else 1)

    def action_search_on(self, direction: int) -> None:
        if self._needle and not (self.view.ready and self.view.search(self._needle, direction)):
            self._tell(f"Nothing here matches “{self._needle}”.", "warning")

    def action_export(self) -> None:
        if self.reading:
            excerpt = self.view.excerpt() if self.view.ready else Excerpt()
            start(self, functools.partial(self._write, self.reading, excerpt))

    async def _write(self, reading: Reading, excerpt: Excerpt) -> None:
        what = name_ranks(excerpt.ranks) if excerpt.ranks else "all ranks"
        what += f", steps {rank_ranges(excerpt.steps)}" if excerpt.steps else ""
        what += ", the time in view" if excerpt.window else ""
        self._tell(f"Exporting {what}…")
        work = functools.partial(self._export, reading.run, reading.findings, excerpt)
        try:
            path = await in_background(work, reading.lock, must_finish=True)
        except RankscopeError as error:
            self._tell(f"Not exported: {error}", "error")
        else:
            self.clear_notifications()
            self._tell(f"Wrote {path} ({what}). Open it at ui.perfetto.dev")

    def action_pause(self) -> None:
        if not self._is_following:
            self._tell("The job is not running. ctrl+r reads the input again.")
            return
        self._paused = not self._paused
        if not self._paused:
            self.reload()
        elif self._next_load:
            self._next_load.stop()
        self._update_tabs()

    def action_read_again(self) -> None:
        if self._can_reload:
            self._paused = self._reload_failed = False
            self._tell("Reading the input again.")
            self.reload()
        else:
            self._tell("Input from a pipe can be read only once.", "warning")

    def action_switch_theme(self) -> None:
        if not self.no_color:
            self.theme = "textual-light" if self.current_theme.dark else "textual-dark"

    def action_keys(self) -> None:
        from rankscope_tui.dialogs.keys import KeysDialog

        own = list(key_lists.keys_of(self.view))
        sections = {self.view_name.capitalize(): own} if own else {}
        self.push_screen(KeysDialog({**sections, "Everywhere": key_lists.EVERYWHERE}))
