"""The ranks' collectives lined up, with the stacks of two sides below."""

from typing import ClassVar

import numpy as np
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from rankscope.core.model.collectives import Group
from rankscope.core.model.finding import Finding, Focus
from rankscope.core.text import counted, name_ranks
from rankscope_tui import sheet_text
from rankscope_tui.dialogs.picker import Picker
from rankscope_tui.looks import BAD, HEADING, MUTED, fit, joined, plain
from rankscope_tui.models.groups import Collectives, Page, Stop, collectives, stop_for
from rankscope_tui.models.sheets import Fold, Sheet
from rankscope_tui.reading import Excerpt, Reading
from rankscope_tui.side_by_side import side_by_side
from rankscope_tui.views.base import NothingToShow, Open, View
from rankscope_tui.widgets.lines import HEADER, Lines
from rankscope_tui.widgets.panel import Panel
from rankscope_tui.widgets.rows import Rows

_NARROWEST_COLUMN = 30
_WIDEST_COLUMN = 64
_LONGEST_CYCLE = 12
_STEP_DIGITS = 6


class CollectivesView(View[Collectives]):
    DEFAULT_CSS = """
    CollectivesView #title { height: 2; }
    CollectivesView #stacks { height: 35%; max-height: 17; }
    CollectivesView.-no-stacks #stacks { height: 2; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("d", "diverge", "Divergence", tooltip="Go to the first divergence, then the next"),
        Binding("g", "pick_group", "Group", tooltip="Pick a group, or each rank's own order"),
        Binding("enter", "choose", "Source", tooltip="Open the call's stack and source"),
        Binding("left,h", "step_column(-1)", "Previous and next column", show=False),
        Binding("right,l", "step_column(1)", "Previous and next column", show=False),
        Binding("T", "timeline", "Show the call on the timeline", show=False),
    ]

    def parts(self) -> ComposeResult:
        self._page: Page | None = None
        self._shown: Collectives | None = None
        self._stop: Stop | None = None
        self._column = self._step_width = 0
        self._matches: dict[str, list[int]] = {}
        self._title, self._rows = Panel(self._draw_title, "title"), Rows()
        self._stacks = Panel(self._draw_stacks, "stacks")
        yield from (self._title, self._rows, self._stacks)

    @property
    def sheet(self) -> Sheet:
        return self.model.sheet

    @property
    def fold(self) -> Fold:
        return self.sheet.folds[self._column]

    def wanted(self, reading: Reading) -> Page | None:
        return self._page

    def prepare(self, reading: Reading, wanted: Page | None) -> Collectives:
        if not any(len(rank.outline) for rank in reading.run):
            raise NothingToShow(
                "The input has no collectives.\n\nRecord the job: rankscope run -- COMMAND\n"
                "Or open its Flight Recorder dumps or torch.profiler traces."
            )
        return collectives(reading, wanted)

    def present(self) -> None:
        before, self._shown, sheet = self._shown, self.model, self.sheet
        was_at = self._rows.cursor
        self._page, self._matches = self.model.page, {}
        self._column = sheet.fold_of.get(self.place.rank, 0)
        self._step_width = _step_width(sheet)
        self.set_class(len(self.reading.run.stacks) == 1, "-no-stacks")
        self._rows.show(len(sheet.labels), self._draw_row, header=True)
        if self._stop or before is None or before.page != self._page or self.follows:
            self._go_to(self._stop.seq if self._stop else None)
            self._stop = None
        else:
            self._rows.keep_on(int(np.searchsorted(sheet.labels, before.sheet.labels[was_at])))
        self._redraw()

    def follow_place(self) -> None:
        self._column = self.sheet.fold_of.get(self.place.rank, self._column)
        self._redraw()

    def aim(self, reading: Reading, finding: Finding) -> None:
        self._stop = stop_for(reading.run, finding)
        self._page = self._stop.page

    def go_to_step(self, step: int) -> bool:
        """Its first call."""
        fold = next((fold for fold in (self.fold, *self.sheet.folds) if fold.rank), self.fold)
        present = np.flatnonzero(fold.rows >= 0)
        steps = fold.rank.outline.column("step", fold.rows[present]) if fold.rank else present[:0]
        return self._rows.move_to_match(present[steps == step][:1].tolist(), 0)

    def search(self, needle: str, direction: int) -> bool:
        number = needle.lstrip("#")
        if number.isdecimal() and len(number) < 18 and int(number) in self.sheet.labels:
            self._go_to(int(number))
            return True
        if needle not in self._matches:
            positions = sheet_text.matching_positions(self.reading.run, self.sheet, needle)
            self._matches = {needle: positions}
        return self._rows.move_to_match(self._matches[needle], direction)

    def excerpt(self) -> Excerpt:
        step = self._step_at(self._rows.cursor)
        steps = None if step is None else tuple(range(max(step - 1, 0), step + 2))
        return Excerpt(self.place.chosen or None, steps)

    def action_diverge(self) -> None:
        stops = self.model.stops
        if not stops:
            self.notify("The ranks agree on every collective that they issued.")
            return
        label = int(self.sheet.labels[self._rows.cursor])
        here = Stop(self.model.page, None if self.sheet.group is None and not label else label)
        self._visit(stops[(stops.index(here) + 1) % len(stops)] if here in stops else stops[0])

    def action_pick_group(self) -> None:
        pages = list(self.model.pages)
        notes = (Text(note, BAD) for note in self.model.pages.values())
        labels = [joined(note, *_describe(page)) for page, note in zip(pages, notes, strict=True)]
        self.app.push_screen(
            Picker("Groups", labels, pages.index(self.model.page)),
            lambda index: None if index is None else self._visit(Stop(pages[index])),
        )

    def action_step_column(self, direction: int) -> None:
        self._select(self._column + direction)

    def action_choose(self) -> None:
        stack = sheet_text.side(self.reading.run, self.fold, self._rows.cursor).stack
        self.open_source(stack, self.fold.numbers[0], name_ranks(self.fold.numbers))

    def action_timeline(self) -> None:
        call = sheet_text.call_at(self.fold, self._rows.cursor)
        if call is not None and self.fold.rank:
            time = int(max(call["issued"], call["start"]))
            focus = Focus(time, self.fold.rank.number, int(call["group"]))
            self.post_message(Open.at("timeline", focus))

    def clicked(self, event: Lines.Clicked) -> None:
        first, _, room = self._layout(self._rows.line_width)
        if event.x >= self._margin:
            self._select(first + (event.x - self._margin) // room)

    def on_rows_moved(self) -> None:
        self._stacks.redraw()

    def _visit(self, stop: Stop) -> None:
        self.follows = False
        if stop.page == self.model.page == self._page:
            self._go_to(stop.seq)
        else:
            self._page, self._stop = stop.page, stop
            self.update()

    def _go_to(self, seq: int | None) -> None:
        sheet = self.sheet
        is_newest = sheet.marked is None or (sheet.is_in_flight and sheet.group is not None)
        usual = len(sheet.labels) - 1 if is_newest else sheet.marked or 0
        position = usual if seq is None else int(np.searchsorted(sheet.labels, seq))
        self._rows.move_to(position)
        self._rows.call_after_refresh(self._rows.centre)

    def _select(self, column: int) -> None:
        if 0 <= column < len(self.sheet.folds) and column != self._column:
            self._column = column
            if self.fold.rank:
                self.place.rank = self.fold.rank.number
            self._redraw()

    def _redraw(self) -> None:
        for part in (self._title, self._rows, self._stacks):
            part.redraw()

    def _step_at(self, position: int) -> int | None:
        calls = (sheet_text.call_at(fold, position) for fold in (self.fold, *self.sheet.folds[:3]))
        steps = (int(call["step"]) for call in calls if call is not None and call["step"] >= 0)
        return next(steps, None)

    def _step_cell(self, text: str) -> str:
        return text.rjust(self._step_width) if self._step_width else ""

    @property
    def _margin(self) -> int:
        return max(len(str(self.sheet.labels[-1])), 4) + 3 + self._step_width

    def _layout(self, width: int) -> tuple[int, int, int]:
        """The first column on screen, how many there are, and their width."""
        room, total = width - self._margin, len(self.sheet.folds)
        count = max(min(total, room // _NARROWEST_COLUMN), 1)
        first = min(self._column // count * count, total - count)
        return first, count, max(min(room // count, _WIDEST_COLUMN), 4)

    def _draw_row(self, position: int, width: int) -> Text:
        sheet, (first, count, room) = self.sheet, self._layout(width)
        if position == HEADER:
            steps = self._step_cell("Step")
            margin = Text(f"{'Call' if sheet.group is None else 'Seq'}{steps}   ", HEADING)
        else:
            step, label = self._step_at(position), int(sheet.labels[position])
            shown = str(label) if sheet.group is not None else f"{label:+}" if label else "at"
            steps = self._step_cell("" if step is None else str(step))
            margin = Text(f"{shown}{steps} ", MUTED)
            margin.append("≠ " if sheet.divergence and position == sheet.marked else "  ", BAD)
        line = fit(margin, self._margin, right=True)
        for column, fold in enumerate(sheet.folds[first : first + count], first):
            if position == HEADER:
                text = Text.assemble("▼ " if column == self._column else "  ")
                text.append_text(sheet_text.fold_title(fold))
            else:
                text = sheet_text.cell(self.reading.run, sheet, fold, position, room - 1)
            line.append_text(fit(text, room - 1)).append(" ")
        return line

    def _draw_title(self, width: int, height: int) -> list[Text]:
        model, sheet = self.model, self.sheet
        name, members = _describe(model.page)
        is_cut = self._layout(width - 1)[1] < len(sheet.folds)
        columns = f"← column {self._column + 1} of {len(sheet.folds)} →" if is_cut else ""
        others = len(model.pages) - 1 - (sheet.group is not None)
        groups = (
            counted(others, "group" if sheet.group is None else "other group") if others else ""
        )
        title = joined(name, columns, members, Text(groups, MUTED))
        if model.cycle:
            shown = [
                *map(str, model.cycle[:_LONGEST_CYCLE]),
                *["…"] * bool(model.cycle[_LONGEST_CYCLE:]),
            ]
            chain = " → ".join([*shown, str(model.cycle[0])])
            note = Text.assemble((f"↻ Deadlock: {chain}", BAD), "  each rank waits for the next")
        elif sheet.divergence:
            at = sheet.divergence
            note = Text(
                f"≠ First divergence, at {at.seq}: the calls differ in {at.aspect.value}", BAD
            )
        else:
            agree = "The calls that were issued agree.  " if sheet.group is not None else ""
            signs = "→ in flight" if sheet.is_in_flight else "○ unfinished  ✗ failed  ∅ not issued"
            note = Text(agree + signs, MUTED)
        return [fit(title, width), fit(note, width)]

    def _draw_stacks(self, width: int, height: int) -> list[Text]:
        run, folds, position = self.reading.run, self.sheet.folds, self._rows.cursor
        current = sheet_text.side(run, self.fold, position)
        sides = {at: sheet_text.side(run, fold, position) for at, fold in enumerate(folds[:4])}
        sides[self._column] = current
        # The one to compare with is the first that stands somewhere else.
        others = sorted(
            sides.keys() - {self._column},
            key=lambda at: (not sides[at].stack, sides[at].stack == current.stack, at),
        )
        pair = [sides[at] for at in sorted([self._column, *others[:1]])]
        return side_by_side(pair, width, height)


def _step_width(sheet: Sheet) -> int:
    """0 where the calls have no steps."""
    calls = (fold.rank.outline.excerpt for fold in sheet.folds if fold.rank)
    last = max((int(rows["step"][-1]) for rows in calls if len(rows)), default=-1)
    return max(len(str(last)), _STEP_DIGITS) + 1 if last >= 0 else 0


def _describe(page: Page) -> tuple[Text, str]:
    if isinstance(page, Group):
        members = name_ranks(page.members) if page.members else ""
        return plain(f"Group {page.label}", HEADING), members
    return Text("Each rank's own order", HEADING), "with sends and receives"
