"""Where one rank's time goes: a tree from module to line, sortable tables, and the hints."""

from typing import ClassVar

from rich.text import Text
from textual import events
from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from rankscope.core.model.finding import Finding, Kind
from rankscope.core.model.frames import user_frame
from rankscope.core.text import counted, duration
from rankscope_profiler.summary.module_tree import NO_MODULE, Level
from rankscope_tui import code
from rankscope_tui.looks import ACCENT, GOOD, MUTED, WARNING, fit, joined, rule
from rankscope_tui.models.profile import (
    HINTS,
    PYTHON,
    SPANS,
    TREE,
    RankProfile,
    rank_of_summary,
    rank_profile,
)
from rankscope_tui.profile_columns import name_of, profile_columns
from rankscope_tui.reading import Excerpt, Reading
from rankscope_tui.views.base import RANK_KEYS, NothingToShow, Open, View
from rankscope_tui.widgets.panel import Panel
from rankscope_tui.widgets.tree import Node, Tree, all_nodes, forest
from rankscope_tui.wrapping import wrapped

Wanted = tuple[int | None, int | None]
"""The rank, unless it is left to `summary`, and the one step to show."""

_MOST_STEPS_NAMED = 6


class ProfileView(View[RankProfile]):
    DEFAULT_CSS = """
    ProfileView #figures { height: 3; }
    ProfileView #note { height: 3; }
    ProfileView.-hints #note { height: 50%; }
    """
    WITHOUT_DATA = ("whole",)
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("right,l", "step_table(1)", "Table", key_display="← →", tooltip="Switch tables"),
        Binding("left,h", "step_table(-1)", show=False),
        Binding("enter", "choose", "Open", tooltip="Open a row, a line's source, or a hint's time"),
        Binding("0", "whole", "Show all steps again, after /step", show=False),
        RANK_KEYS,
    ]

    def parts(self) -> ComposeResult:
        self._title = ""
        self._step: int | None = None
        self._contents: dict[str, list[Node]] = {}
        self._tab_ends: list[tuple[int, str]] = []
        self._figures, self._tabs = Panel(self._draw_figures, "figures"), Panel(self._draw_tabs)
        self._table, self._note = Tree(), Panel(self._draw_note, "note")
        yield from (self._figures, self._tabs, self._table, self._note)

    def wanted(self, reading: Reading) -> Wanted:
        is_left_open = self.place.rank == self.place.first_rank
        return None if is_left_open else self.place.rank, self._step

    def prepare(self, reading: Reading, wanted: Wanted) -> RankProfile:
        number, step = wanted
        number = reading.derived(rank_of_summary) if number is None else number
        if rank := reading.run.ranks.get(number):
            profile = reading.derived(rank_profile, rank, step)
            if profile.tables:
                return profile
        if step is not None:
            raise NothingToShow(f"Nothing was recorded in step {step}.\n\n0 shows all steps.")
        raise NothingToShow(
            f"The input has no operators or kernels of rank {number}.\n\n"
            "Record the job: rankscope run --detail sampled -- COMMAND\n"
            "Or open a torch.profiler trace or an Nsight Systems export."
        )

    def present(self) -> None:
        if self._asked and self._asked[1] == (None, self._step) and self.display:
            self.place.rank, self.place.first_rank = self.model.summary.rank, None
        if self._step != self.model.step:
            self.notify(f"This screen does not have step {self._step}.", severity="warning")
            self._step = None
        for title, roots in self.model.tables.items():
            if title not in self._contents:
                self._open_costliest(title, roots)
        self._contents = dict(self.model.tables)
        if hints := [finding for finding in self.reading.findings if finding.kind == Kind.HINT]:
            self._contents[HINTS] = forest(HINTS, hints, lambda hint: hint.summary)
        self._figures.redraw()
        self._open(self._title if self._title in self._contents else next(iter(self._contents)))

    def go_to_step(self, step: int) -> bool:
        self._step = step
        self.update()
        return True

    def search(self, needle: str, direction: int) -> bool:
        """If this table has no match, the first of the others that has one opens."""
        if self._table.search(needle, direction):
            return True
        for title, roots in self._contents.items():
            if any(needle in name_of(title, node.row).plain.lower() for node in all_nodes(roots)):
                self._open(title)
                return self._table.search(needle, 0)
        return False

    def excerpt(self) -> Excerpt:
        steps = None if self._step is None else (self._step,)
        return Excerpt(self.place.chosen or (self.model.summary.rank,), steps)

    def action_step_table(self, direction: int) -> None:
        titles = list(self._contents)
        self._open(titles[(titles.index(self._title) + direction) % len(titles)])

    def action_choose(self) -> None:
        node, number = self._table.items[self._table.cursor], self.model.summary.rank
        if isinstance(node.row, Finding):
            self.post_message(Open("timeline", node.row))
        elif self._title == TREE and node.row.stack:
            self.open_source(node.row.stack, number, f"rank {number}")
        else:
            self._table.action_toggle_row()

    def action_whole(self) -> None:
        self._step = None
        self.update()

    def on_click(self, event: events.Click) -> None:
        if event.widget is self._tabs:
            column = event.screen_x - self._tabs.content_region.x
            self._open(next((title for end, title in self._tab_ends if column < end), self._title))

    def on_rows_moved(self) -> None:
        self._note.redraw()

    def _open_costliest(self, title: str, nodes: list[Node]) -> None:
        """Down to the operators of the costliest module. Spans are few, and all open."""
        if title == SPANS:
            for node in nodes:
                self._table.opened.add(node.path)
                self._open_costliest(title, node.children)
            return
        if title == TREE and nodes[0].row.name == NO_MODULE and nodes[1:]:
            nodes = nodes[1:]
        while nodes and (title == PYTHON or (title == TREE and nodes[0].row.level is Level.MODULE)):
            self._table.opened.add(nodes[0].path)
            nodes = nodes[0].children

    def _open(self, title: str) -> None:
        self._title, roots = title, self._contents[title]
        self._table.plant(profile_columns(title, roots, self._table.margin), roots)
        self.set_class(title == HINTS, "-hints")
        self._tabs.redraw()
        self._note.redraw()

    def _draw_tabs(self, width: int, height: int) -> list[Text]:
        """Where they do not all fit, the first ones give way."""
        labels = {}
        for title, rows in self._contents.items():
            name = f"{title} ({len(rows)})" if title == HINTS else title
            is_open = title == self._title
            labels[title] = Text(f"[{name}]", "bold reverse") if is_open else Text(f" {name} ")
        titles, line = list(labels), Text()
        wanted = titles[: titles.index(self._title) + 2]
        while sum(len(labels[title]) for title in wanted) > width - 2 and wanted[0] != self._title:
            del wanted[0], titles[0]
            line = Text("…")
        self._tab_ends = []
        for title in titles:
            self._tab_ends.append((len(line.append_text(labels[title])), title))
        return [fit(line, width)]

    def _draw_figures(self, width: int, height: int) -> list[Text]:
        steps, gpu = self.model.summary.steps, self.model.summary.gpu
        first: list[Text | str] = [Text(f"Rank {self.model.summary.rank}", "bold")]
        shares = []
        if steps and self.model.step is not None:
            only = Text(f"only step {self.model.step} (0 shows all)", WARNING)
            first += [only, duration(steps.median_ns)]
        elif steps:
            first += [counted(steps.count, "step"), f"median {duration(steps.median_ns)}"]
            first += [f"p95 {duration(steps.p95_ns)}"]
        if steps:
            parts = {name[:-3]: time for name, time in vars(steps.breakdown).items() if time}
            shares = [f"{name} {time / sum(parts.values()):.0%}" for name, time in parts.items()]
        if gpu and gpu.span_ns:
            first += [f"GPU busy {gpu.busy_ns / gpu.span_ns:.0%}"]
        lines = (joined(*first), joined(*shares), Text(self._basis(), MUTED))
        return [fit(line, width) for line in lines]

    def _basis(self) -> str:
        sampled = self.model.sampled
        if not len(sampled):
            if self.model.step is not None:
                return "The operators of this step were not recorded."
            return "No whole step was sampled, so times are totals." * (TREE in self._contents)
        if len(sampled) > _MOST_STEPS_NAMED:
            named = f"{', '.join(map(str, sampled[:3]))}, …, {sampled[-1]}"
        else:
            named = ", ".join(map(str, sampled))
        return f"Operators, per step, rest on {counted(len(sampled), 'sampled step')}: {named}"

    def _draw_note(self, width: int, height: int) -> list[Text]:
        row, hints = self._table.items[self._table.cursor].row, self._contents.get(HINTS)
        if isinstance(row, Finding):
            paragraphs = [(row.summary, "bold"), *((line, "") for line in row.evidence)]
            paragraphs += [(line, GOOD) for line in row.advice.splitlines()]
            lines = [line for text, style in paragraphs for line in wrapped(text, width, style)]
            return [rule("", width), *lines]
        if self._title == TREE and (frame := user_frame(row.stack)):
            recorded_at = code.last_seen(self.reading.run, self.model.summary.rank)
            return [rule("", width), fit(code.frame_with_source(frame, recorded_at), width)]
        if len(name := name_of(self._title, row).plain) > width // 3:
            return [rule("", width), *wrapped(name, width)]
        if hints:
            title = Text(f"Hint 1 of {len(hints)}" if hints[1:] else "Hint", ACCENT)
            return [rule(title, width), *wrapped(hints[0].row.summary, width)]
        return [rule("", width)]
