"""A heat map of how much of each step each rank spent waiting."""

import functools
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from rankscope.core.model import tables
from rankscope.core.model.finding import Finding, Focus
from rankscope.core.text import duration
from rankscope.core.timing.step_times import StepTimes, step_times
from rankscope_tui.looks import MUTED, ROLES, concatenated, fit, joined, rule
from rankscope_tui.reading import Excerpt, Reading
from rankscope_tui.views.base import NothingToShow, Open, View
from rankscope_tui.widgets.lines import HEADER, Lines
from rankscope_tui.widgets.panel import Panel
from rankscope_tui.widgets.rows import Rows

_SHADES = "·░▒▓█"
_LEVELS = np.array([0.05, 0.25, 0.5, 0.75])
_LEFT, _RIGHT = 14, 6
_WIDEST_CELL = 6


@dataclass(frozen=True)
class HeatMap:
    times: StepTimes
    waited: tables.Rows
    lasted: tables.Rows
    """Both are running totals along the steps, so that a cell of many steps costs the same."""
    row_of: dict[int, int]


@functools.lru_cache(maxsize=1)
def _grid(steps: int, room: int) -> tuple[tables.Rows, int]:
    """The steps at which cells begin, and the width of a cell."""
    edges = np.append(np.arange(0, steps, -(-steps // room)), steps)
    return edges, min(room // (len(edges) - 1), _WIDEST_CELL)


class WaitingView(View[HeatMap]):
    DEFAULT_CSS = "WaitingView #details { height: 3; }"
    WITHOUT_DATA = ("timeline",)
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "choose", "Open step", tooltip="Show this rank and step on the timeline"),
        Binding("w", "timeline", "Timeline", tooltip="Back to the timeline"),
        Binding("left,h", "step(-1)", "Previous and next step", show=False),
        Binding("right,l", "step(1)", "Previous and next step", show=False),
    ]

    def parts(self) -> ComposeResult:
        self._position, self._step = 0, tables.UNKNOWN
        self._rows, self._details = Rows(), Panel(self._draw_details, "details")
        yield from (Panel(self._draw_title), self._rows, self._details)

    def prepare(self, reading: Reading, wanted: Any) -> HeatMap:
        times = step_times(reading.run)
        if times is None:
            raise NothingToShow(
                "The input has no steps with timed collectives of two or more ranks.\n\n"
                "Record the job: rankscope run -- COMMAND"
            )
        waited, lasted = (
            np.pad(np.cumsum(spent, 1), ((0, 0), (1, 0)))
            for spent in (times.waiting, times.lengths)
        )
        return HeatMap(times, waited, lasted, {r.number: at for at, r in enumerate(times.ranks)})

    def present(self) -> None:
        self._rows.show(len(self.model.row_of), self._draw_row, header=True)
        if self.follows and self.reading.is_live:
            self._select(len(self.model.times.steps) - 1)
        self._go_to_step(self._step)
        self.follow_place()

    def follow_place(self) -> None:
        self._rows.move_to(self.model.row_of.get(self.place.rank, self._rows.cursor))

    def prove(self, finding: Finding) -> None:
        self._go_to_step(tables.UNKNOWN if finding.step is None else finding.step)

    def go_to_step(self, step: int) -> bool:
        self._go_to_step(step)
        return self._step == step

    def search(self, needle: str, direction: int) -> bool:
        number = needle.removeprefix("rank").strip()
        if not number.isdecimal() or len(number) > 9:
            return False
        self._rows.move_to(self.model.row_of.get(int(number), self._rows.cursor))
        return int(number) in self.model.row_of

    def excerpt(self) -> Excerpt:
        steps = self.model.times.steps[slice(*self._cell())].tolist()
        return Excerpt(self.place.chosen or None, tuple(steps) if steps[0] >= 0 else None)

    def action_step(self, direction: int) -> None:
        first, last = self._cell()
        self._select(last if direction > 0 else first - 1)

    def action_choose(self) -> None:
        times, row = self.model.times, self._rows.cursor
        middle = (int(times.start[row, self._position]) + int(times.end[row, self._position])) // 2
        self.post_message(Open.at("timeline", Focus(middle, times.ranks[row].number)))

    def action_timeline(self) -> None:
        self.post_message(Open("timeline"))

    def clicked(self, event: Lines.Clicked) -> None:
        edges, size = self._grid(self._rows.line_width)
        if 0 <= (column := (event.x - _LEFT) // size) < len(edges) - 1:
            self._select(int(edges[column]))

    def on_rows_moved(self) -> None:
        self.place.rank = self.model.times.ranks[self._rows.cursor].number
        self._details.redraw()

    def _go_to_step(self, step: int) -> None:
        steps = self.model.times.steps
        self._select(int(steps.searchsorted(step)) if step >= 0 else self._position)

    def _select(self, position: int) -> None:
        steps = self.model.times.steps
        self._position = max(min(position, len(steps) - 1), 0)
        self._step = int(steps[self._position])
        self._rows.redraw_line(self._rows.cursor)
        self._details.redraw()

    def _grid(self, width: int) -> tuple[tables.Rows, int]:
        return _grid(len(self.model.times.steps), max(width - _LEFT - _RIGHT, 1))

    def _cell(self) -> tuple[int, int]:
        edges, _ = self._grid(self._rows.line_width)
        column = int(edges.searchsorted(self._position, "right")) - 1
        return int(edges[column]), int(edges[column + 1])

    def _draw_title(self, width: int, height: int) -> list[Text]:
        bounds = ["<5%", *(f"{level:.0%}+" for level in _LEVELS)]
        title = Text("Share of the time spent waiting  ", "bold")
        legend = (((f" {a}", "yellow"), f" {b}") for a, b in zip(_SHADES, bounds, strict=True))
        return [fit(Text.assemble(title, *(part for pair in legend for part in pair)), width)]

    def _draw_row(self, index: int, width: int) -> Text:
        model, (edges, size) = self.model, self._grid(width)
        if index == HEADER:
            return self._header(edges, size)
        waited, lasted = model.waited[index], model.lasted[index]
        first, last = edges[:-1], edges[1:]
        shares = (waited[last] - waited[first]) / np.maximum(lasted[last] - lasted[first], 1)
        levels = _LEVELS.searchsorted(shares, "right").tolist()
        cells = "".join([_SHADES[level] * size for level in levels])
        row = [Text(cells, "yellow")]
        if index == self._rows.cursor:
            mark = (int(edges.searchsorted(self._position, "right")) - 1) * size + (size - 1) // 2
            row = [row[0][:mark], Text("◆", "bold reverse"), row[0][mark + 1 :]]
        number = model.times.ranks[index].number
        role = self.reading.roles.get(number, "")
        label = Text(f"{number:<4} {role}".ljust(_LEFT), ROLES.get(role, ""))
        return concatenated([label, *row, f"{waited[-1] / max(lasted[-1], 1):{_RIGHT}.0%}"])

    def _header(self, edges: tables.Rows, size: int) -> Text:
        steps, line, room = self.model.times.steps, "", (len(edges) - 1) * size
        for column in range(0, len(edges) - 1, -(-10 // size)):
            label = f"▏{steps[edges[column]] if steps[0] >= 0 else edges[column] + 1}"
            line = line.ljust(column * size) + label * (column * size + len(label) <= room)
        title = Text("Rank    Step" if steps[0] >= 0 else "Rank Stretch", "bold")
        return Text.assemble(fit(title, _LEFT), (line.ljust(room), MUTED), ("   All", "bold"))

    def _draw_details(self, width: int, height: int) -> list[Text]:
        model, row, (first, last) = self.model, self._rows.cursor, self._cell()
        waits = model.waited[:, last] - model.waited[:, first]
        lasted = int(model.lasted[row, last] - model.lasted[row, first])
        low, high = model.times.steps[[first, last - 1]].tolist()
        when = f"step {low}" if low == high else f"steps {low}-{high}"
        if low < 0:
            when = f"stretch {first + 1} between collectives, as the input has too few steps"
        least = int(waits.argmin())
        return [
            rule(joined(Text(f"Rank {model.times.ranks[row].number}", "bold"), when), width),
            Text(f"It was in collectives for {duration(waits[row])} of {duration(lasted)}."),
            Text(
                f"Rank {model.times.ranks[least].number} waited least, {duration(waits[least])}. "
                "A slow rank waits less than the others.",
                MUTED,
            ),
        ]
