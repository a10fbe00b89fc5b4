"""What all screens do alike: prepare in the background, keep the place, say what is missing."""

import asyncio
import functools
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from rich.text import Text
from textual import events
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Vertical
from textual.message import Message
from textual.widget import Widget

from rankscope.core.errors import RankscopeError
from rankscope.core.model.finding import Finding, Focus, Kind
from rankscope.core.model.frames import Frame, Stack
from rankscope_tui.background import in_background, start
from rankscope_tui.code import last_seen
from rankscope_tui.reading import Excerpt, Place, Reading
from rankscope_tui.widgets.lines import HEADER, Lines
from rankscope_tui.widgets.panel import Panel
from rankscope_tui.wrapping import wrapped

M = TypeVar("M")

_MOST_KEPT = 4
_SLOW_AFTER_S = 0.3
_NOTICE_WIDTH = 76
_MOVING_KEYS = {
    *("up", "down", "left", "right", "h", "j", "k", "l", "pageup", "pagedown", "home"),
    *("shift+left", "shift+right", "a", "d", "plus", "equals_sign", "minus", "0", "enter"),
}

RANK_KEYS = Binding("right_square_bracket", "app.step_rank(1)", "Rank", key_display="[ ]")
"""They work everywhere. This puts them in the footer of a screen that shows few ranks."""


class NothingToShow(RankscopeError):
    """Its text says what the input lacks, and how to record it."""


@dataclass
class Open(Message):
    """Asks for another screen, at the place that proves a finding."""

    view: str
    finding: Finding | None = None
    step: int | None = None

    @classmethod
    def at(cls, view: str, focus: Focus) -> "Open":
        """For a place that no finding names."""
        return cls(view, Finding(Kind.PAUSE, "", _focus=focus))


@dataclass
class FindingInView(Message):
    finding: Finding


@dataclass
class OpenAttempt(Message):
    number: int


class Busy(Message):
    """A view has begun or ended a long wait for its data."""


class View(Widget, Generic[M], can_focus=False):
    DEFAULT_CSS = """
    View { height: 1fr; layout: vertical; }
    View > #notice { height: 1fr; }
    """
    WITHOUT_DATA: ClassVar[tuple[str, ...]] = ()
    """The actions that work while there is nothing to show."""
    HAS_STEPS: ClassVar[bool] = True
    """If not, a search for a step that it cannot show opens that step's own screen."""

    reading: Reading
    model: M
    """Both are set once `ready`."""

    def __init__(self, place: Place) -> None:
        super().__init__()
        self.place = place
        self.ready = False
        self.is_slow = False
        self.follows = True
        """The user has not moved, so the view keeps to the newest part of a running job."""
        self.step_to_find: int | None = None
        """Where to go as soon as the view is shown and ready."""
        self._idle = asyncio.Event()
        self._newest: Reading | None = None
        self._asked: tuple[Reading, Hashable] | None = None
        self._kept: dict[Hashable, M] = {}
        self._to_prove: Finding | None = None
        self._notice = "Preparing…"
        self._notice_panel = Panel(self._draw_notice, "notice")
        self._notice_panel.can_focus = True
        self._body = Vertical()
        self._body.display = False

    def parts(self) -> ComposeResult:
        raise NotImplementedError

    def wanted(self, reading: Reading) -> Hashable:
        """All that the model depends on, apart from the reading."""
        return None

    def prepare(self, reading: Reading, wanted: Any) -> M:
        """Runs in another thread, so it must touch no widget. May raise `NothingToShow`."""
        raise NotImplementedError

    def present(self) -> None:
        """Shows `self.model`, at the place where the user was."""
        raise NotImplementedError

    def aim(self, reading: Reading, finding: Finding) -> None:
        """Sets what `wanted` must be for `prove`."""

    def prove(self, finding: Finding) -> None:
        """Goes to the place that proves it."""

    def search(self, needle: str, direction: int) -> bool:
        """`needle` is in lower case. Direction 0 may stay where the cursor is."""
        raise NotImplementedError

    def go_to_step(self, step: int) -> bool:
        """False if the view does not have that step."""
        return False

    def excerpt(self) -> Excerpt:
        return Excerpt(self.place.chosen or None)

    def action_choose(self) -> None:
        """Enter, or a double click."""

    def clicked(self, event: Lines.Clicked) -> None:
        """The list's own cursor has moved already."""

    def follow_place(self) -> None:
        """The current or the chosen ranks may have changed."""

    def compose(self) -> ComposeResult:
        yield self._notice_panel
        with self._body:
            yield from self.parts()

    def update(self, reading: Reading | None = None, finding: Finding | None = None) -> None:
        if reading and reading is not self._newest:
            self._newest, self._kept = reading, {}
        if self._newest is None:
            return
        if finding:
            self._to_prove = finding
            self.aim(self._newest, finding)
        asked = reading, wanted = self._newest, self.wanted(self._newest)
        if asked == self._asked and not finding:
            if self.ready:
                self.follow_place()
                self._find_step()
            return
        self._asked = asked
        self.workers.cancel_node(self)
        if wanted in self._kept:
            self._adopt(reading, self._kept[wanted])
        else:
            self._idle.clear()
            start(self, functools.partial(self._prepare, reading, wanted))

    def take_focus(self) -> None:
        body = (lines for lines in self.query(Lines) if lines.can_focus)
        self.screen.set_focus(next(body) if self.ready else self._notice_panel)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        return self.ready or action in self.WITHOUT_DATA

    def open_source(self, stack: Stack, rank: int, title: str, frame: Frame | None = None) -> None:
        from rankscope_tui.dialogs.source import SourceDialog  # the highlighter is a slow import

        if stack:
            recorded_at = last_seen(self.reading.run, rank)
            self.app.push_screen(SourceDialog(title, stack, frame, recorded_at))
        else:
            self.notify("The input has no stack for this.", severity="warning")

    def on_key(self, event: events.Key) -> None:
        if event.key in _MOVING_KEYS or event.key == "end":
            self.follows = event.key == "end"

    def on_mouse_down(self) -> None:
        self.follows = False

    def on_lines_scrolled(self) -> None:
        self.follows = False

    def on_lines_clicked(self, event: Lines.Clicked) -> None:
        self.clicked(event)
        if event.twice and event.index != HEADER:
            self.action_choose()

    async def settled(self) -> None:
        """Returns once nothing is being prepared."""
        await self._idle.wait()

    async def _prepare(self, reading: Reading, wanted: Hashable) -> None:
        slow = self.set_timer(_SLOW_AFTER_S, lambda: self._set_slow(True))
        try:
            model = await in_background(lambda: self.prepare(reading, wanted), reading.lock)
        except RankscopeError as error:
            self._notice, self._to_prove = str(error), None
            self._set_ready(False)
            self._finish()
        else:
            self._kept = {**dict([*self._kept.items()][1 - _MOST_KEPT :]), wanted: model}
            self._adopt(reading, model)
        finally:
            slow.stop()

    def _adopt(self, reading: Reading, model: M) -> None:
        self.reading, self.model = reading, model
        self._set_ready(True)
        self.present()
        if finding := self._to_prove:
            self._to_prove, self.follows = None, False
            self.prove(finding)
        self._finish()
        self._find_step()

    def _find_step(self) -> None:
        if self._idle.is_set() and (step := self.step_to_find) is not None:
            self.step_to_find, self.follows = None, False
            if not self.go_to_step(step) and self.HAS_STEPS:
                self.notify(f"This screen does not have step {step}.", severity="warning")

    def _finish(self) -> None:
        self._idle.set()
        self._set_slow(False)

    def _set_slow(self, is_slow: bool) -> None:
        if is_slow != self.is_slow:
            self.is_slow = is_slow
            self.post_message(Busy())

    def _set_ready(self, ready: bool) -> None:
        changed, self.ready = ready != self.ready, ready
        self._notice_panel.redraw()
        if changed:
            self._body.display, self._notice_panel.display = ready, not ready
            if self.display:
                self.take_focus()

    def _draw_notice(self, width: int, height: int) -> list[Text]:
        room = min(width, _NOTICE_WIDTH)
        lines = [
            line
            for index, paragraph in enumerate(self._notice.split("\n"))
            for line in wrapped(paragraph, room, "" if index else "bold")
        ]
        margin = " " * ((width - max(line.cell_len for line in lines)) // 2)
        above = [Text()] * ((height - len(lines)) // 3)
        return [*above, *(Text.assemble(margin, line) for line in lines)]
