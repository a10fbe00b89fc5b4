"""The app: it loads, follows a running job, and switches between the screens."""

import bisect
import functools
import importlib
import os
import re
from collections.abc import Callable
from typing import Any, ClassVar

from rich.text import Text
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Container
from textual.notifications import SeverityLevel

from rankscope.core.errors import RankscopeError
from rankscope.core.model.finding import Finding
from rankscope.core.text import name_ranks, printable, rank_ranges
from rankscope_tui import key_lists, looks
from rankscope_tui.attempt_text import attempt_labels
from rankscope_tui.background import in_background, start
from rankscope_tui.following import Follower
from rankscope_tui.reading import Excerpt, Exporter, NoDumpYet, Place, Reading, Source, identity
from rankscope_tui.views.base import FindingInView, Open, OpenAttempt, View
from rankscope_tui.widgets.key_bar import KeyBar
from rankscope_tui.widgets.loading import Loading
from rankscope_tui.widgets.tab_bar import TABS, TabBar

_TAB_OF = {"flame": "stacks", "waiting": "timeline", "step": "steps"}
_STEP = re.compile(r"step\s*(\d{1,9})", re.ASCII)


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
        Binding("A", "pick_attempt", show=False),
        Binding("p", "pause", show=False),
        Binding("ctrl+r", "read_again", show=False),
        Binding("t", "switch_theme", show=False),
        Binding("question_mark", "keys", "Keys"),
        Binding("q,ctrl+c", "quit", "Quit"),
    ]

    def __init__(self, source: Source, export: Exporter) -> None:
        super().__init__(ansi_color=True if "NO_COLOR" in os.environ else None)
        self.ansi_theme_dark, self.ansi_theme_light = looks.DARK, looks.LIGHT
        self.reading: Reading | None = None
        self.place = Place()
        self.view_name = TABS[0]
        self._source, self._export = source, export
        self._views: dict[str, View[Any]] = {}
        self._came_from: list[str] = []
        self._needle = ""
        self._step_to_find: int | None = None
        self._usual_attempt = 1
        self._failure: RankscopeError | None = None
        """Of the last reading."""
        self._tabs, self._body, self._loading_screen = TabBar(), Container(), Loading(source.name)
        self.follower = Follower(self, source, self._loading_screen.report, self._receive)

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
        self.follower.read_now()

    async def _receive(self, result: Reading | RankscopeError) -> None:
        if isinstance(result, Reading):
            self._failure = None
            await self._accept(result)
        else:
            if self.reading and not self._failure:
                self._tell(f"Cannot read the job again: {result}", "warning")
            elif not self.reading and isinstance(result, NoDumpYet):
                self._loading_screen.wait(str(result))
            elif not self.reading:
                self.exit(result)
            self._failure = result
        self._update_tabs()

    async def _accept(self, reading: Reading) -> None:
        before = self.reading
        if self.follower.attempt is None:
            self._usual_attempt = reading.attempt
        if before is None or before.attempt != reading.attempt:
            await self._begin_with(reading)
            return
        known = set(map(identity, before.findings))
        has_new_error = False
        for finding in reading.findings:
            if finding.severity == "error" and identity(finding) not in known:
                has_new_error = True
                if self.view_name != "verdict":
                    self._tell(f"New {finding.kind}: {finding.summary}. Press 1.", "error")
        if before.finding and before.finding is not before.findings[0] and not has_new_error:
            reading = reading.about(before.finding)
        self.reading = reading
        if self.place.rank not in reading.run.ranks:
            self.place.rank = next(iter(reading.numbers), 0)
        self.view.update(reading)
        await self.view.settled()  # its cost counts towards the pause

    async def _begin_with(self, reading: Reading) -> None:
        """Steps, times and cursors of one attempt mean nothing in another."""
        is_first, self.reading = self.reading is None, reading
        blamed = [number for number in reading.roles if number in reading.run.ranks]
        rank = next(iter(blamed or reading.numbers), 0)
        self.place = Place(rank, first_rank=rank)
        self._views, self._came_from, self._step_to_find = {}, [], None
        await self._body.remove_children()
        await self._show("steps" if self.view_name == "step" else self.view_name)
        if not is_first:
            self._tell(f"This is attempt {reading.attempt} of {reading.attempts}.")

    @property
    def _is_following(self) -> bool:
        return self._source.can_reload and self.reading is not None and self.reading.is_live

    async def _show(
        self, name: str, finding: Finding | None = None, step: int | None = None
    ) -> None:
        if name not in self._views:
            module = importlib.import_module(f"rankscope_tui.views.{name}")
            view = getattr(module, f"{name.capitalize()}View")(self.place)
            view.step_to_find = None if name == "step" else self._step_to_find
            await self._body.mount(view)
            self._views[name] = view
        self.view_name = name
        self.clear_notifications()
        for other, view in self._views.items():
            view.display = other == name
        self.view.take_focus()
        if finding or step is not None:
            self.view.step_to_find = step
        self.view.update(self.reading, finding)
        self._update_tabs()

    def _update_tabs(self) -> None:
        status = Text()
        if self._is_following:
            status = Text("● live", looks.GOOD)
            if self.follower.is_paused or self._failure:
                status = Text("paused" if self.follower.is_paused else "! stale", looks.WARNING)
        if self._views and self.view.is_slow:
            status = Text("working", looks.ACCENT)
        source = looks.plain(self._source.name, looks.MUTED)
        if self.reading and self.reading.attempts > 1:
            source.append(f", attempt {self.reading.attempt}")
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
            present = (number for number in named if number is not None and number in ranks)
            self.place.rank, self.place.first_rank = next(present, self.place.rank), None
        await self.action_open(event.view, finding, event.step)

    def on_finding_in_view(self, event: FindingInView) -> None:
        if self.reading:
            self.reading = self.reading.about(event.finding)

    async def action_open(
        self, name: str, finding: Finding | None = None, step: int | None = None
    ) -> None:
        if not self._views:
            self.view_name = name
            self._update_tabs()
        elif name != self.view_name:
            self._came_from.append(self.view_name)
            await self._show(name, finding, step)

    async def action_back(self) -> None:
        if self._came_from:
            await self._show(self._came_from.pop())

    def action_step_rank(self, direction: int) -> None:
        if self.reading and (numbers := self.reading.numbers):
            position = bisect.bisect_left(numbers, self.place.rank) + direction
            self.place.rank = numbers[position % len(numbers)]
            self.place.first_rank = None
            self.view.update()

    async def _ask(self, label: str, example: str, answered: Callable[[str | None], Any]) -> None:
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
            self.place.chosen = self.reading.ranks_named(text)
        except RankscopeError as error:
            self._tell(str(error), "error")
            return
        if self.place.chosen and self.place.rank not in self.place.chosen:
            self.place.rank = self.place.chosen[0]
        self.place.first_rank = None
        self.view.update()

    async def action_search(self) -> None:
        await self._ask(
            "Search:", "a name, a number, or step 73; then n for the next", self._search
        )

    async def _search(self, text: str | None) -> None:
        if text is None:
            return
        if step := _STEP.fullmatch(text.lower()):
            await self._find_step(int(step[1]))
        else:
            self._needle = text.lower() or self._needle
            self.action_search_on(0 if text else 1)

    async def _find_step(self, step: int) -> None:
        self._step_to_find = self.place.step = step
        for name, view in self._views.items():
            view.step_to_find = None if name == "step" else step  # which always shows `place.step`
        if self.view.ready and self.view.HAS_STEPS:
            self.view.update()
        elif not (self.view.ready and self.view.go_to_step(step)):
            await self.action_open("step")

    def action_search_on(self, direction: int) -> None:
        if self._needle:
            self.view.follows = False
            if not (self.view.ready and self.view.search(self._needle, direction)):
                self._tell(f"Nothing here matches “{self._needle}”.", "warning")

    def action_pick_attempt(self) -> None:
        from rankscope_tui.dialogs.picker import Picker

        if self.reading and self.reading.attempts > 1:
            picker = Picker("Attempts", attempt_labels(self.reading), self.reading.attempt - 1)
            self.push_screen(picker, lambda at: None if at is None else self._open_attempt(at + 1))
        else:
            self._tell("The input holds one attempt.")

    def on_open_attempt(self, event: OpenAttempt) -> None:
        self._open_attempt(event.number)

    def _open_attempt(self, number: int) -> None:
        if self.reading and number != self.reading.attempt:
            # A return to the newest attempt also goes on to those that follow it.
            is_newest = number == self._usual_attempt == self.reading.attempts
            self.follower.attempt = None if is_newest else number
            self.action_read_again(f"Reading attempt {number}.")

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
        if self.follower.is_paused:
            self.follower.resume()
        else:
            self.follower.pause()
        self._update_tabs()

    def action_read_again(self, message: str = "Reading the input again.") -> None:
        if self._source.can_reload:
            self._failure = None
            self._tell(message)
            self.follower.resume()
        else:
            self._tell("Input from a pipe can be read only once.", "warning")

    async def action_quit(self) -> None:
        """To give up on the first dump is an error, as a wrong path may be the cause."""
        self.exit(None if self.reading else self._failure)

    def action_switch_theme(self) -> None:
        if not self.no_color:
            self.theme = "textual-light" if self.current_theme.dark else "textual-dark"

    def action_keys(self) -> None:
        from rankscope_tui.dialogs.keys import KeysDialog

        keys = list(key_lists.keys_of(self.view))
        sections = {self.view_name.capitalize(): keys} if keys else {}
        self.push_screen(KeysDialog({**sections, "Everywhere": key_lists.EVERYWHERE}))
