"""One step of one rank beside a typical step: its parts, the late rank, its lines and values."""

from collections.abc import Iterator
from typing import ClassVar, NamedTuple

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from rankscope.core.model.frames import Stack, line_of
from rankscope.core.source_lines import source_line
from rankscope.core.text import duration
from rankscope_profiler.summary import step_view
from rankscope_profiler.summary.contrast import Contrast
from rankscope_profiler.summary.text.page import change_cell, time_cell
from rankscope_profiler.summary.text.steps import part_label
from rankscope_tui import code
from rankscope_tui.looks import ACCENT, HEADING, MUTED, WARNING, cut_line, fit, joined, plain, rule
from rankscope_tui.models.step_curves import number
from rankscope_tui.models.steps import RankSteps, steps_of
from rankscope_tui.reading import Excerpt, Reading
from rankscope_tui.views.base import RANK_KEYS, Open, View
from rankscope_tui.widgets.panel import Panel
from rankscope_tui.widgets.rows import Rows

_CELL = 11
_NOTABLE_SHARE = 0.1


class _Row(NamedTuple):
    figures: tuple[str, ...] = ()
    name: str = ""
    style: str = ""
    stack: Stack = ()


class StepView(View[RankSteps]):
    DEFAULT_CSS = """
    StepView #title { height: 3; }
    StepView #source { height: 25%; max-height: 12; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "choose", "Source", tooltip="Open the line's stack and source"),
        Binding("right,l", "move(1)", "Step", key_display="← →", tooltip="Previous and next step"),
        Binding("left,h", "move(-1)", show=False),
        Binding("d", "late_rank", "Go to the rank that the others waited for", show=False),
        Binding("T", "timeline", "Timeline", tooltip="Show the step on the timeline"),
        RANK_KEYS,
    ]

    def parts(self) -> ComposeResult:
        self._view: step_view.StepView | None = None
        self._lines: list[_Row] = []
        self._title, self._rows = Panel(self._draw_title, "title"), Rows()
        self._source = Panel(self._draw_source, "source")
        yield from (self._title, self._rows, self._source)

    def wanted(self, reading: Reading) -> int:
        return self.place.rank

    def prepare(self, reading: Reading, wanted: int) -> RankSteps:
        return steps_of(reading, wanted)

    def present(self) -> None:
        before, self._view = self._view, self.model.views.of(self.place.step)
        self._lines = list(_rows_of(self._view)) if self._view else []
        self._rows.show(len(self._lines), self._draw_row)
        if not (before and (before.rank, before.step) == (self.model.number, self.place.step)):
            self._rows.cursor = 1  # below the titles
            self._rows.scroll_to_line(0)
        self._title.redraw()
        self._source.redraw()

    def follow_place(self) -> None:
        self.present()

    def search(self, needle: str, direction: int) -> bool:
        return self._rows.move_to_next(lambda at: needle in self._lines[at].name.lower(), direction)

    def excerpt(self) -> Excerpt:
        return Excerpt(self.place.chosen or None, (self.place.step,))

    def action_choose(self) -> None:
        if self._stack:
            self.open_source(self._stack, self.model.number, f"rank {self.model.number}")

    def action_move(self, direction: int) -> None:
        self.place.step = self.model.following(self.place.step, direction if self._view else 0)
        self.present()

    def action_late_rank(self) -> None:
        if self._view and self._view.late and self._view.late.rank in self.reading.run.ranks:
            self.place.rank = self._view.late.rank
            self.update()
        else:
            self.notify("No rank was late in this step.")

    def action_timeline(self) -> None:
        self.post_message(Open("timeline", step=self.place.step))

    def on_rows_moved(self) -> None:
        self._source.redraw()

    @property
    def _stack(self) -> Stack:
        return self._lines[self._rows.cursor].stack if self._lines else ()

    def _draw_row(self, index: int, width: int) -> Text:
        row = self._lines[index]
        figures = "".join(figure.rjust(_CELL) for figure in row.figures)[2:] + "  "
        name = cut_line(plain(row.name, ACCENT if row.stack else ""), width - len(figures))
        line = Text.assemble(figures, name, style=row.style)
        if (called := line_of(row.stack)) and line.cell_len + 20 < width:
            source = source_line(called.user, code.last_seen(self.reading.run, self.model.number))
            line.append_text(plain(f"   {source}", MUTED))
        return fit(line, width)

    def _draw_title(self, width: int, height: int) -> list[Text]:
        view, steps = self._view, self.model
        if view is None:
            return [
                Text(f"The input has no step {self.place.step} of rank {steps.number}.", HEADING),
                Text(f"It has steps {steps.numbers[0]} to {steps.numbers[-1]}. ← → go there."),
            ]
        title = Text(f"Step {view.step} of rank {view.rank} took {duration(view.time_ns)}", HEADING)
        title.append(f"; a typical step takes {duration(view.typical_ns)}", "not bold")
        notes: list[Text | str] = [f"It holds: {', '.join(view.phases)}"] if view.phases else []
        if view.late:
            late = f"The others waited {duration(view.late.time_ns)} for rank {view.late.rank}"
            notes.append(Text(late + " (d goes there)" * (view.late.rank != view.rank), WARNING))
        if view.is_sampled:
            notes.append(Text("Operators were recorded", MUTED))
        return [fit(title, width), fit(joined(*notes), width), rule("", width)]

    def _draw_source(self, width: int, height: int) -> list[Text]:
        line = line_of(self._stack)
        if line is None:
            return [rule("", width), Text("Lines come from stack samples, one every 50 ms.", MUTED)]
        recorded_at = code.last_seen(self.reading.run, self.model.number)
        lines = code.excerpt(line.user, recorded_at, height - 1)
        return [
            rule(code.frame_label(line.user), width),
            *(lines or [code.why_no_source(line.user)]),
        ]


def _rows_of(view: step_view.StepView) -> Iterator[_Row]:
    def compared(contrast: Contrast, name: str) -> _Row:
        excess = contrast.excess_ns if contrast.is_clear else 0
        figures = (time_cell(contrast.time_ns), time_cell(contrast.usual_ns), change_cell(excess))
        is_notable = excess > _NOTABLE_SHARE * view.time_ns
        return _Row(figures, name, WARNING if is_notable else "", contrast.stack)

    titles = ("This step", "Typical", "Difference")
    if view.lines:
        yield _Row(titles, "Line", HEADING)
        yield from (compared(line, line.name) for line in view.lines)
        yield _Row()
    yield _Row(titles, "Part", HEADING)
    yield from (compared(part, part_label(part.name)) for part in view.parts)
    if view.values:
        yield _Row()
        yield _Row(("This step", "Before", ""), "Value", HEADING)
        for value in view.values:
            yield _Row((number(value.value, 4), number(value.usual, 4), ""), value.name)
