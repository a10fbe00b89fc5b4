"""Where one rank's time goes: sortable tables, and the hints."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

from rich.text import Text
from textual import events
from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from rankscope.core.model.finding import Finding, Kind
from rankscope.core.text import byte_size, counted, duration
from rankscope_profiler.summary.collectives import CollectiveCost
from rankscope_profiler.summary.overview import RankSummary, summarize_rank
from rankscope_profiler.summary.tally import Cost
from rankscope_tui.looks import ACCENT, GOOD, fit, joined, rule
from rankscope_tui.reading import Excerpt, Reading
from rankscope_tui.views.base import RANK_KEYS, NothingToShow, Open, View
from rankscope_tui.widgets.panel import Panel
from rankscope_tui.widgets.table import Column, Table
from rankscope_tui.wrapping import wrapped

_TABLES = {
    "Operators": "operators",
    "Modules": "modules",
    "Kernels": "kernels",
    "Lines": "lines",
    "Samples": "stack_samples",
    "Collectives": "collectives",
}
_HINTS = "Hints"


class ProfileView(View[RankSummary]):
    DEFAULT_CSS = """
    ProfileView #figures { height: 3; }
    ProfileView #note { height: 3; }
    ProfileView.-hints #note { height: 50%; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("right,l", "step_table(1)", "Table", key_display="← →", tooltip="Switch tables"),
        Binding("left,h", "step_table(-1)", show=False),
        Binding("enter", "choose", "Show a hint on the timeline", show=False),
        RANK_KEYS,
    ]

    def parts(self) -> ComposeResult:
        self._title = ""
        self._contents: dict[str, Sequence[Any]] = {}
        self._figures, self._tabs = Panel(self._draw_figures, "figures"), Panel(self._draw_tabs)
        self._table, self._note = Table[Any](), Panel(self._draw_note, "note")
        yield from (self._figures, self._tabs, self._table, self._note)

    def wanted(self, reading: Reading) -> int:
        return self.place.rank

    def prepare(self, reading: Reading, wanted: int) -> RankSummary:
        if wanted in reading.run.ranks:
            summary = summarize_rank(reading.run, reading.run.ranks[wanted])
            if any(getattr(summary, field) for field in _TABLES.values()):
                return summary
        raise NothingToShow(
            f"The input has no operators or kernels of rank {wanted}.\n\n"
            "Record the job: rankscope run --detail sampled -- COMMAND\n"
            "Or open a torch.profiler trace or an Nsight Systems export."
        )

    def present(self) -> None:
        tables = {title: getattr(self.model, field) for title, field in _TABLES.items()}
        tables[_HINTS] = [one for one in self.reading.findings if one.kind == Kind.HINT]
        self._contents = {title: rows for title, rows in tables.items() if rows}
        self._figures.redraw()
        self._open(self._title if self._title in self._contents else next(iter(self._contents)))

    def search(self, needle: str, direction: int) -> bool:
        return self._table.search(needle, direction)

    def excerpt(self) -> Excerpt:
        return Excerpt(self.place.chosen or (self.model.rank,))

    def action_step_table(self, direction: int) -> None:
        titles = list(self._contents)
        self._open(titles[(titles.index(self._title) + direction) % len(titles)])

    def action_choose(self) -> None:
        if isinstance(hint := self._table.current, Finding):
            self.post_message(Open("timeline", hint))

    def on_click(self, event: events.Click) -> None:
        if event.widget is self._tabs:
            end = self._tabs.content_region.x
            for title, label in zip(self._contents, self._tab_labels(), strict=True):
                end += label.cell_len
                if event.screen_x < end:
                    self._open(title)
                    return

    def on_rows_moved(self) -> None:
        self._note.redraw()

    def _open(self, title: str) -> None:
        self._title, rows = title, self._contents[title]
        if title == _HINTS:
            hint = Column[Finding]("Hint", 20, lambda one: one.summary, grows=True)
            self._table.fill([hint], rows, lambda one: one.summary)
        elif title == "Collectives":
            identity = lambda one: (one.group, one.op, (one.mean_bytes or 0).bit_length())  # noqa: E731
            self._table.fill(_collective_columns(rows), rows, identity)
        else:
            self._table.fill(_cost_columns(title, rows), rows, lambda one: (title, one.name))
        self.set_class(title == _HINTS, "-hints")
        self._tabs.redraw()
        self._note.redraw()

    def _tab_labels(self) -> Iterator[Text]:
        for title, rows in self._contents.items():
            name = f"{title} ({len(rows)})" if title == _HINTS else title
            yield Text(f"[{name}]", "bold reverse") if title == self._title else Text(f" {name} ")

    def _draw_tabs(self, width: int, height: int) -> list[Text]:
        return [fit(Text.assemble(*self._tab_labels()), width)]

    def _draw_figures(self, width: int, height: int) -> list[Text]:
        steps, gpu = self.model.steps, self.model.gpu
        first: list[Text | str] = [Text(f"Rank {self.model.rank}", "bold")]
        shares = []
        if steps:
            first += [counted(steps.count, "step"), f"median {duration(steps.median_ns)}"]
            first += [f"p95 {duration(steps.p95_ns)}"]
            parts = {name[:-3]: time for name, time in vars(steps.breakdown).items() if time}
            shares = [f"{name} {time / sum(parts.values()):.0%}" for name, time in parts.items()]
        if gpu and gpu.span_ns:
            first += [f"GPU busy {gpu.busy_ns / gpu.span_ns:.0%}"]
        return [fit(joined(*first), width), fit(joined(*shares), width)]

    def _draw_note(self, width: int, height: int) -> list[Text]:
        current, hints = self._table.current, self._contents.get(_HINTS)
        if isinstance(current, Finding):
            paragraphs = [(current.summary, "bold"), *((line, "") for line in current.evidence)]
            paragraphs += [(line, GOOD) for line in current.advice.splitlines()]
            lines = [line for text, style in paragraphs for line in wrapped(text, width, style)]
            return [rule("", width), *lines]
        if isinstance(current, Cost) and len(current.name) > width // 3:
            return [rule("", width), *wrapped(current.name, width)]
        if hints:
            title = Text(f"Hint 1 of {len(hints)}" if hints[1:] else "Hint", ACCENT)
            return [rule(title, width), *wrapped(hints[0].summary, width)]
        return [rule("", width)]


def _figure(
    rows: Sequence[Any], title: str, field: str, write: Callable[[int], str], optional: int = 0
) -> Column[Any]:
    def cell(row: Any) -> str:
        value = getattr(row, field)
        return write(value) if value else ""

    def number(row: Any) -> float:
        return getattr(row, field) or 0

    width = max(len(title) + 1, len(cell(max(rows, key=number))), 8)
    return Column(title, width, cell, number, optional=optional)


def _figures(rows: Sequence[Any], *wanted: tuple[Any, ...]) -> list[Column[Any]]:
    return [_figure(rows, *one) for one in wanted if any(getattr(row, one[1]) for row in rows)]


def _cost_columns(title: str, rows: Sequence[Cost]) -> list[Column[Any]]:
    times = [("Total", "total_ns", duration)]
    if title != "Kernels":
        times = [("Self", "self_ns", duration), *times, ("GPU", "gpu_ns", duration)]
    count = ("Samples" if title == "Samples" else "Calls", "count", "{:,}".format, 1)
    figures = _figures(rows, ("Per step", "step_ns", duration), *times, count)
    return [*figures, Column("Name", 24, lambda row: row.name, grows=True)]


def _collective_columns(rows: Sequence[CollectiveCost]) -> list[Column[Any]]:
    figures = _figures(
        rows,
        ("Total", "total_ns", duration),
        ("Waiting", "waiting_ns", duration),
        ("Transfer", "transfer_ns", duration, 2),
        ("Calls", "count", "{:,}".format),
        ("Size", "mean_bytes", byte_size),
        ("Bus per s", "bus_bytes_per_s", byte_size, 1),
    )
    return [*figures, Column("Name", 24, lambda row: f"{row.op} in {row.group}", grows=True)]
