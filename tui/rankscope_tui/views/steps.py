"""Step times and recorded values over the whole run, by rank, and the steps that stand out."""

from typing import ClassVar, NamedTuple

import numpy as np
from rich.text import Text
from textual import events
from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from rankscope.core.model.finding import Finding, Kind
from rankscope.core.model.tables import Rows
from rankscope.core.text import duration
from rankscope_profiler.summary.step_view import StepView
from rankscope_profiler.summary.text.steps import describe_change
from rankscope_tui import plots
from rankscope_tui.looks import ACCENT, MUTED, ROLES, concatenated, cut_line, fit, joined, rule
from rankscope_tui.models.step_curves import STEP_TIME, StepCurve, common_scale, step_curves
from rankscope_tui.models.steps import Mark, MarkedStep, RankSteps, steps_of
from rankscope_tui.reading import Excerpt, Reading
from rankscope_tui.views.base import RANK_KEYS, Open, View
from rankscope_tui.widgets.lines import HEADER, Lines
from rankscope_tui.widgets.panel import Panel
from rankscope_tui.widgets.table import Column, Table
from rankscope_tui.wrapping import wrapped

_MOST_COMPARED = 8
_FEWEST_IN_VIEW = 8
_SHARE_WORTH_NAMING = 0.25


class Steps(NamedTuple):
    steps: RankSteps
    curves: dict[int, dict[str, StepCurve]]
    """Of the current rank and those beside it."""


class StepsView(View[Steps]):
    DEFAULT_CSS = """
    StepsView #plot { height: 56%; }
    StepsView #note { height: 3; }
    """
    WITHOUT_DATA = ("waiting",)
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "choose", "Open step", tooltip="Show the step beside a typical one"),
        Binding("right,l", "move(1)", "Step", key_display="← →", tooltip="Move along the plot"),
        Binding("left,h", "move(-1)", show=False),
        Binding("c", "curve", "Curve", tooltip="Next curve: own work, loss, gradient norm, ..."),
        Binding(
            "plus,equals_sign", "zoom(0.25)", "Zoom", key_display="+ -", tooltip="Zoom in, out"
        ),
        Binding("minus", "zoom(4)", show=False),
        Binding("0", "whole", "Show the whole run", show=False),
        Binding("w", "waiting", "Heat map of waiting, by rank and step", show=False),
        RANK_KEYS,
    ]

    def parts(self) -> ComposeResult:
        self._curve, self._step = STEP_TIME, 0
        self._selected_row: MarkedStep | None = None
        self._zoom: tuple[int, int] | None = None
        self._plot, self._table = Panel(self._draw_plot, "plot"), Table[MarkedStep]()
        self._note = Panel(self._draw_note, "note")
        yield from (self._plot, self._table, self._note)

    @property
    def steps(self) -> RankSteps:
        return self.model.steps

    @property
    def _curves(self) -> dict[str, StepCurve]:
        return self.model.curves[self.steps.number]

    def wanted(self, reading: Reading) -> tuple[int, ...]:
        return self.place.rank_and_others(reading, _MOST_COMPARED)

    def prepare(self, reading: Reading, wanted: tuple[int, ...]) -> Steps:
        steps, ranks = steps_of(reading, wanted[0]), reading.run.ranks
        curves = {number: reading.derived(step_curves, ranks[number]) for number in sorted(wanted)}
        return Steps(steps, curves)

    def present(self) -> None:
        self._curve = self._curve if self._curve in self._curves else STEP_TIME
        listed = self.steps.listed
        self._table.fill(self._columns(), listed, lambda row: row.step)
        if self.follows:
            is_notable = listed and listed[0].marks[0] is not Mark.STARTUP
            is_still = is_notable and not self.reading.is_live
            self._step = listed[0].step if is_still else int(self.steps.numbers[-1])
            self._zoom = None
        self._select(self.steps.nearest(self._step))

    def prove(self, finding: Finding) -> None:
        if finding.kind is Kind.SPIKE and "loss" in self._curves:
            self._curve = "loss"
        self._select(self.steps.nearest(self._step if finding.step is None else finding.step))

    def go_to_step(self, step: int) -> bool:
        self._select(self.steps.nearest(step))
        return self._step == step

    def search(self, needle: str, direction: int) -> bool:
        if needle.isdecimal() and len(needle) < 10:
            return self.go_to_step(int(needle))
        if curves := [name for name in self._curves if needle in name]:
            self._curve = curves[0]
            self._select(self._step)
            return True
        return self._table.search(needle, direction)

    def excerpt(self) -> Excerpt:
        return Excerpt(self.place.chosen or None, (self._step,))

    def action_choose(self) -> None:
        """On the rank that the others waited for, whose lines explain the step."""
        view = self.steps.views.of(self._step)
        if view and view.late and view.late.rank in self.reading.run.ranks:
            self.place.rank = view.late.rank
        self.place.step = self._step
        self.post_message(Open("step"))

    def action_move(self, direction: int) -> None:
        """By one step, or to the peak of the next column where a column holds several."""
        first, end = self._window
        per_column = (end - first) // self._room
        step = self.steps.following(self._step, direction)
        if per_column > 1:
            edges = self._edges
            column = max(min(plots.column_of(edges, self._step) + direction, self._room - 1), 0)
            peak = self._curves[self._curve].series.peak_between(*edges[column : column + 2])
            is_onward = peak is not None and (peak - self._step) * direction > 0
            step = peak if peak and is_onward else self._step + direction * per_column
        self._select(self.steps.nearest(step))

    def action_curve(self) -> None:
        names = list(self._curves)
        self._curve = names[(names.index(self._curve) + 1) % len(names)]
        self._select(self._step)

    def action_zoom(self, factor: float) -> None:
        (first, end), whole = self._window, self._whole
        length = max(round((end - first) * factor), _FEWEST_IN_VIEW)
        self._zoom = self._around(self._step, length) if length < whole[1] - whole[0] else None
        self._plot.redraw()

    def action_whole(self) -> None:
        self._zoom = None
        self._plot.redraw()

    def action_waiting(self) -> None:
        self.post_message(Open("waiting"))

    def on_rows_moved(self) -> None:
        """`_select` moves the cursor too, and may have gone on before this is told."""
        if self._table.current is not self._selected_row:
            self._select_row()

    def _select_row(self) -> None:
        if row := self._table.current:
            self._select(row.step)

    def on_key(self, event: events.Key) -> None:
        """Where the plot is elsewhere, the first move goes to the row under the cursor."""
        row = self._table.current
        if event.key in ("up", "down", "j", "k") and row and row.step != self._step:
            event.stop()
            self._select_row()

    def clicked(self, event: Lines.Clicked) -> None:
        if event.index != HEADER:
            self._select_row()

    def on_click(self, event: events.Click) -> None:
        column = event.screen_x - self._plot.content_region.x - plots.AXIS_WIDTH
        if event.widget is self._plot and 0 <= column < self._room:
            first, end = self._edges[column : column + 2].tolist()
            peak = self._curves[self._curve].series.peak_between(first, end)
            self._select(self.steps.nearest(first if peak is None else peak))
            if event.chain > 1:
                self.action_choose()

    def _select(self, step: int) -> None:
        self._step = step
        if self._zoom and not self._zoom[0] <= step < self._zoom[1]:
            self._zoom = self._around(step, self._zoom[1] - self._zoom[0])
        if (index := self._table.index_of(step)) is not None:
            self._table.move_to(index, centre=False)
        self._selected_row = self._table.current
        if self._table.shows_cursor != (index is not None):
            self._table.shows_cursor = index is not None
            self._table.refresh()
        self._plot.redraw()
        self._note.redraw()

    @property
    def _whole(self) -> tuple[int, int]:
        steps = self._curves[STEP_TIME].series.places
        return int(steps[0]), int(steps[-1]) + 1

    @property
    def _window(self) -> tuple[int, int]:
        return self._zoom or self._whole

    @property
    def _room(self) -> int:
        return max(self._plot.size.width - plots.AXIS_WIDTH, 1)

    @property
    def _edges(self) -> Rows:
        return plots.column_edges(*self._window, self._room)

    def _around(self, step: int, length: int) -> tuple[int, int]:
        first = max(min(step - length // 2, self._whole[1] - length), self._whole[0])
        return first, first + length

    def _columns(self) -> list[Column[MarkedStep]]:
        def why(row: MarkedStep) -> Text:
            if Mark.CHANGE in row.marks and (change := self.steps.change):
                return Text(f"from {duration(change.before_ns)} to {duration(change.after_ns)}")
            return _explanation(row.view)

        def what(row: MarkedStep) -> Text:
            sign, name, style = row.marks[0].value
            return Text(f"{sign} {name}{'+' * (len(row.marks) > 1)}", style)

        width = max(len(str(self.steps.numbers[-1])), 5)
        return [
            Column("Step", width, lambda row: str(row.step), lambda row: row.step),
            Column("Time", 7, lambda row: duration(row.view.time_ns), lambda row: row.view.time_ns),
            Column("Mark", 13, what),
            Column("Where the time went", 20, why, grows=True, cut=cut_line),
        ]

    def _draw_plot(self, width: int, height: int) -> list[Text]:
        curves = {
            number: of_rank[self._curve]
            for number, of_rank in self.model.curves.items()
            if self._curve in of_rank
        }
        edges, scale = self._edges, common_scale(list(curves.values()))
        cursor = plots.column_of(edges, self._step)
        columns = {number: curve.series.columns(edges) for number, curve in curves.items()}
        strips = [
            plots.rank_strip(
                number, values, scale, self._style(number), number == self.steps.number
            )
            for number, values in list(columns.items())[: height // 3]
            if len(columns) > 1
        ]
        rows = max(height - 4 - len(strips), 1)
        return [
            fit(self._title(scale.is_logarithmic), width),
            self._marks(edges),
            *plots.chart(columns[self.steps.number], scale, rows, cursor),
            plots.step_axis(edges[:-1], cursor),
            *strips,
            rule(self._legend(), width),
        ]

    def _style(self, number: int) -> str:
        return ROLES.get(self.reading.roles.get(number, ""), MUTED)

    def _title(self, is_logarithmic: bool) -> Text:
        steps, names = self.steps, list(self._curves)
        figures = []
        if self._curve == STEP_TIME:
            figures = [f"median {duration(steps.median_ns)}", f"p95 {duration(steps.p95_ns)}"]
        has_means = self._curve == STEP_TIME and self._window[0] < steps.numbers[0]
        return joined(
            Text(f"Rank {steps.number}, {self._curve}", "bold"),
            *figures,
            "log scale" * is_logarithmic,
            Text(f"means before step {steps.numbers[0]}" * bool(has_means), MUTED),
            Text(f"curve {names.index(self._curve) + 1} of {len(names)}" * (len(names) > 1), MUTED),
        )

    def _marks(self, edges: Rows) -> Text:
        cells: list[Text | str] = [" "] * (len(edges) - 1)
        # Where marks share a column, the rarer one shows.
        for mark, steps in sorted(self.steps.marks.items(), key=lambda item: -len(item[1])):
            sign, cuts = Text(mark.value[0], mark.value[2]), steps.searchsorted(edges)
            columns = np.flatnonzero(np.diff(cuts))
            marked = steps[cuts[columns]]
            for column in (np.minimum(edges.searchsorted(marked), columns) + columns) // 2:
                cells[column] = sign
        return concatenated([" " * plots.AXIS_WIDTH, *cells])

    def _legend(self) -> Text:
        entries = (mark.value for mark in self.steps.marks)
        legend = Text("  ").join(Text(f"{sign} {name}", style) for sign, name, style in entries)
        return legend or Text("No step stands out", MUTED)

    def _draw_note(self, width: int, height: int) -> list[Text]:
        view, change = self.steps.views.of(self._step), self.steps.change
        title: list[Text | str] = [Text(f"Step {self._step}", "bold")]
        if view:
            title += [f"{duration(view.time_ns)}, typical {duration(view.typical_ns)}"]
        series, scale = self._curves[self._curve]
        if self._curve != STEP_TIME and (value := series.at(self._step)) is not None:
            title += [Text(f"{self._curve} {scale.write(value)}", ACCENT)]
        if change and self._step in (change.step, self.steps.numbers[-1]):
            return [rule(joined(*title), width), *wrapped(describe_change(change), width)]
        return [rule(joined(*title), width), cut_line(_explanation(view), width)]


def _explanation(view: StepView | None) -> Text:
    """Only what accounts for a good share of the time that the step lost."""
    if view is None:
        return Text()
    least = _SHARE_WORTH_NAMING * max(view.time_ns - view.typical_ns, view.typical_ns / 2)
    if view.late and view.late.rank != view.rank and view.late.time_ns > least:
        return Text(f"waited {duration(view.late.time_ns)} for rank {view.late.rank}")
    lines = [line for line in view.lines[:1] if line.is_clear]
    for contrast in (*lines, max(view.parts, key=lambda part: part.excess_ns)):
        if contrast.excess_ns > least:
            return joined(contrast.name)
    return joined(*view.phases)
