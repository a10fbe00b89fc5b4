"""A map of all ranks by host, and a table of where each one stands."""

import collections
import functools
import operator
from collections.abc import Callable
from typing import Any, ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from rankscope.core.model.finding import Finding, title_of
from rankscope.core.text import byte_size, counted, duration
from rankscope_tui.code import frame_label, frame_with_source, last_seen
from rankscope_tui.looks import (
    ACCENT,
    MUTED,
    ROLES,
    STATES,
    cut_line,
    cut_start,
    fit,
    joined,
    rule,
    state_label,
)
from rankscope_tui.models.rank_rows import RankRow, rank_rows
from rankscope_tui.reading import Excerpt, Reading
from rankscope_tui.views.base import NothingToShow, Open, View
from rankscope_tui.widgets.lines import Lines
from rankscope_tui.widgets.panel import Panel
from rankscope_tui.widgets.rank_map import RankMap
from rankscope_tui.widgets.table import Column, Table

_TROUBLED = ("stuck", "dead", "missing")


class RanksView(View[list[RankRow]]):
    DEFAULT_CSS = "RanksView #details { height: 3; }"
    HAS_STEPS = False
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "choose", "Source", tooltip="Open the rank's stack and source"),
        Binding("c", "collective", "Collective", tooltip="Show the rank's last collective"),
        Binding("d", "next_trouble", "Trouble", tooltip="Next blamed, stuck, dead or missing rank"),
        Binding("space", "mark", "Choose the rank for the timeline and export", show=False),
    ]

    def parts(self) -> ComposeResult:
        self._legend, self._map = Panel(self._draw_legend), RankMap()
        self._table, self._details = Table[RankRow](), Panel(self._draw_details, "details")
        self._followed: int | None = None
        yield from (self._legend, self._map, Panel(lambda width, _: [rule("", width)]), self._table)
        yield self._details

    def prepare(self, reading: Reading, wanted: Any) -> list[RankRow]:
        if rows := rank_rows(reading):
            return rows
        raise NothingToShow("The input names no rank.\n\nRecord the job: rankscope run -- COMMAND")

    def present(self) -> None:
        self._map.fill(self.model)
        self._table.fill(self._columns(), self.model, lambda row: row.number)
        self._legend.redraw()
        self.follow_place()

    def follow_place(self) -> None:
        if self.place.rank != self._followed:
            self._go_to(self.place.rank)
        self._table.redraw()
        self._details.redraw()

    def prove(self, finding: Finding) -> None:
        missing = self.reading.run.missing_ranks
        self._go_to([*finding.culprits, *finding.suspects, *missing, self.place.rank][0])

    def go_to_step(self, step: int) -> bool:
        """The next rank that is in that step."""
        rows = self._table.items
        return self._table.move_to_next(lambda at: step in (rows[at].step, rows[at].device_step), 0)

    def search(self, needle: str, direction: int) -> bool:
        if needle.isdecimal() and len(needle) < 10 and self._go_to(int(needle)):
            return True
        return self._table.search(needle, direction)

    def excerpt(self) -> Excerpt:
        return Excerpt(self.place.chosen or (self.place.rank,))

    def action_choose(self) -> None:
        row = self._table.current
        if row and row.focus and not row.stack:
            self.action_collective()
        elif row:
            self.open_source(row.stack, row.number, f"rank {row.number}")

    def action_collective(self) -> None:
        if (row := self._table.current) and row.focus:
            self.post_message(Open.at("collectives", row.focus))
        else:
            self.notify("The input has no collective of this rank.", severity="warning")

    def action_next_trouble(self) -> None:
        roles, rows = self.reading.roles, enumerate(self._table.items)
        troubled = [at for at, row in rows if row.state in _TROUBLED or row.number in roles]
        if not self._table.move_to_match(troubled, 1):
            self.notify("No rank is blamed, stuck, dead or missing.")

    def action_mark(self) -> None:
        if (row := self._table.current) and row.number in self.reading.run.ranks:
            self.place.chosen = tuple(sorted({*self.place.chosen} ^ {row.number}))
            self._table.redraw_line(self._table.cursor)
        self._table.action_move(1)

    def on_rows_moved(self) -> None:
        if row := self._table.current:
            self._map.point_at(row.number)
            if row.number in self.reading.run.ranks:
                self.place.rank = row.number
            self._followed = self.place.rank
            self._details.redraw()

    def clicked(self, event: Lines.Clicked) -> None:
        if event.lines is self._map:
            self._go_to(self._map.rank_at(event.index, event.x))

    def _go_to(self, number: int | None) -> bool:
        if (index := self._table.index_of(number)) is not None:
            self._table.move_to(index)
            self.on_rows_moved()
        return index is not None

    def _draw_legend(self, width: int, height: int) -> list[Text]:
        states = collections.Counter(row.state for row in self.model)
        hosts = {row.host for row in self.model if row.host}
        scope = counted(len(self.model), "rank") + (
            f" on {counted(len(hosts), 'host')}" if hosts else ""
        )
        counts = [
            Text(f"{sign} {states[state]:,} {state}", style)
            for state, (sign, style) in STATES.items()
            if state in states
        ]
        finding = self.reading.finding
        blame = Text(
            f"blame for {title_of(finding)}" if finding and self.reading.roles else "", MUTED
        )
        return [fit(joined(Text(scope, "bold"), *counts, blame), width)]

    def _draw_details(self, width: int, height: int) -> list[Text]:
        """What a narrow table has to leave out."""
        row, run = self._table.items[self._table.cursor], self.reading.run
        pid = run.ranks[row.number].process.pid if row.number in run.ranks else None
        title = joined(
            Text(f"Rank {row.number}", "bold"), row.host, f"process {pid}" if pid else ""
        )
        lines = [joined(row.collective, row.group and f"group {row.group}")]
        if row.on_device:
            on_host = f"Host: step {row.step}, {row.on_host}"
            lines = [joined(on_host, f"Device: step {row.device_step}, {row.on_device}")]
        if row.frame:
            lines.append(frame_with_source(row.frame, last_seen(run, row.number)))
        return [rule(title, width), *(cut_line(line, width) for line in lines if line)]

    def _columns(self) -> list[Column[RankRow]]:
        rows, roles = self.model, self.reading.roles

        def rank(row: RankRow) -> Text | str:
            is_chosen = row.number in self.place.chosen
            return Text(f"+{row.number}", ACCENT) if is_chosen else str(row.number)

        def role(row: RankRow) -> Text | str:
            word = roles.get(row.number)
            return Text(word, ROLES[word]) if word else ""

        def line(row: RankRow) -> Text | str:
            return frame_label(row.frame) if row.frame else ""

        def text(title: str, cell: Callable[[RankRow], str], most: int, **options: Any) -> None:
            if longest := max(len(cell(row)) for row in rows):
                width = min(max(longest, len(title) + 1), most)
                columns.append(Column(title, width, cell, **options))

        def figure(title: str, field: str, write: Callable[[int], str], optional: int = 0) -> None:
            value = operator.attrgetter(field)
            if (highest := max(map(value, rows))) >= 0:
                width = 8 if write is byte_size else max(len(write(highest)), len(title) + 1)
                cell = functools.partial(_known, value, write)
                columns.append(Column(title, width, cell, value, optional=optional))

        state_width = max(len(state_label(row.state)) for row in rows)
        columns: list[Column[RankRow]] = [
            Column("Rank", 5, rank, lambda row: row.number, smallest_first=True),
            Column("State", state_width, lambda row: state_label(row.state)),
        ]
        has_devices = any(row.on_device for row in rows)
        figure("Still", "still_ns", duration)
        if roles:
            columns.append(Column("Blame", 7, role))
        text("Machine", lambda row: row.host, 24, optional=3, cut=cut_start)
        if not has_devices:
            figure("Step", "step", str)
        text(
            "Host (step)",
            lambda row: _in_step(row.on_host, row.step),
            24,
            grows=True,
            cut=cut_start,
        )
        text("Device (step)", lambda row: _in_step(row.on_device, row.device_step), 28)
        text("Last collective", lambda row: row.collective, 26, optional=4 * has_devices)
        text("Group", lambda row: row.group, 40, optional=5)
        figure("Memory", "memory", byte_size, optional=2)
        if places := [len(row.frame.place) for row in rows if row.frame]:
            width = min(max(places), 24)
            optional = 3 if has_devices else 1
            columns.append(Column("Line", width, line, grows=True, optional=optional, cut=cut_line))
        return columns


def _in_step(activity: str, step: int) -> str:
    return f"{activity} ({step})" if activity and step >= 0 else activity


def _known(value: Callable[[RankRow], int], write: Callable[[int], str], row: RankRow) -> str:
    return write(value(row)) if value(row) >= 0 else ""
