"""Steps, collectives, threads and streams of a few ranks, on the aligned clock."""

from typing import ClassVar, NamedTuple

import numpy as np
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from rankscope.core.model.finding import Finding
from rankscope.core.text import duration, name_ranks
from rankscope_tui import time_axis
from rankscope_tui.looks import ACCENT, MUTED, ROLES, WARNING, fit, joined, plain, rule
from rankscope_tui.models.lanes import Lane, RankTimeline, rank_timeline
from rankscope_tui.reading import Excerpt, Reading
from rankscope_tui.time_axis import Window
from rankscope_tui.views.base import RANK_KEYS, NothingToShow, Open, View
from rankscope_tui.widgets.lines import HEADER, Lines
from rankscope_tui.widgets.panel import Panel
from rankscope_tui.widgets.rows import Rows

_FOLDED_DEPTH = 2
_MOST_RANKS = 64
_LIVE_WINDOWS = 3

_Key = tuple[int, str, int]


class _Row(NamedTuple):
    rank: RankTimeline
    track: str
    depth: int
    lane: Lane
    is_first_of_rank: bool
    can_unfold: bool
    is_first_of_track: bool

    @property
    def key(self) -> _Key:
        return self.rank.number, self.track, self.depth


class TimelineView(View[list[RankTimeline]]):
    DEFAULT_CSS = "TimelineView #details { height: 4; }"
    WITHOUT_DATA = ("waiting",)
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("plus,equals_sign", "zoom(0.5)", "Zoom", key_display="+ -", tooltip="Zoom in, out"),
        Binding("minus", "zoom(2)", show=False),
        Binding("a,shift+left", "pan(-1)", "Pan", key_display="a d", tooltip="Pan left, right"),
        Binding("d,shift+right", "pan(1)", show=False),
        Binding("w", "waiting", "Waiting", tooltip="Heat map of waiting, by rank and step"),
        Binding("left,h", "step(-1)", "Previous and next event", show=False),
        Binding("right,l", "step(1)", "Previous and next event", show=False),
        Binding("enter", "choose", "Zoom to the event", show=False),
        Binding("0", "whole", "Show the whole run", show=False),
        Binding("space", "unfold", "Show or fold a track's deeper levels", show=False),
        RANK_KEYS,
    ]

    def parts(self) -> ComposeResult:
        self._lanes: list[_Row] = []
        self._unfolded: set[tuple[int, str]] = set()
        self._window = self._whole = Window(0, 1)
        self._time = 0
        self._selected: tuple[Lane, int] | None = None
        self._title, self._rows = Panel(self._draw_title), Rows()
        self._details = Panel(self._draw_details, "details")
        yield from (self._title, self._rows, self._details)

    @property
    def row(self) -> _Row:
        return self._lanes[self._rows.cursor]

    @property
    def _event(self) -> int:
        """The cursor may reach another lane, and be drawn there, before we are told."""
        if self._selected and self._selected[0] is self.row.lane:
            return self._selected[1]
        return self.row.lane.at(self._time)

    def wanted(self, reading: Reading) -> tuple[int, ...]:
        ranks = self.place.ranks_to_compare(reading)
        return tuple(sorted(sorted(ranks, key=lambda rank: rank != self.place.rank)[:_MOST_RANKS]))

    def prepare(self, reading: Reading, wanted: tuple[int, ...]) -> list[RankTimeline]:
        prepared = [reading.derived(rank_timeline, reading.run.ranks[number]) for number in wanted]
        if timelines := [timeline for timeline in prepared if timeline]:
            return timelines
        raise NothingToShow(
            "The input has no timed events.\n\nRecord the job: rankscope run -- COMMAND\n"
            "Or open a torch.profiler trace or an Nsight Systems export."
        )

    def present(self) -> None:
        saw_all, is_first = self._window == self._whole, not self._lanes
        self._whole = Window(min(r.first for r in self.model), max(r.last for r in self.model))
        window = self._whole if saw_all else self._window
        if is_first or (self.follows and self.reading.is_live):
            window = self._first_window().within(self._whole)
            self._time = (
                window.end - 1 if self.reading.is_live else window.start + window.length // 2
            )
        self._window = window.within(self._whole)
        self._lay_out()
        self._show(window)
        self.follow_place()
        self._select(self._time)

    def _first_window(self) -> Window:
        """A typical step, or the latest moments of a running job. Not the start-up."""
        ranks = sorted(self.model, key=lambda rank: rank.number != self.place.rank)
        typical = next((Window(*rank.typical) for rank in ranks if rank.typical), None)
        if typical and self.reading.is_live:
            return Window(self._whole.end - _LIVE_WINDOWS * typical.length, self._whole.end)
        return typical or self._whole

    def follow_place(self) -> None:
        if self.row.rank.number != self.place.rank:
            rows = [at for at, row in enumerate(self._lanes) if row.rank.number == self.place.rank]
            if rows:
                self._rows.move_to(rows[0])
                self._rows.call_after_refresh(self._rows.reveal_up_to, rows[-1])

    def go_to_step(self, step: int) -> bool:
        rank = self.row.rank
        index = int(rank.steps.rows["step"].searchsorted(step))
        if step not in rank.steps.rows["step"][index : index + 1]:
            return False
        self._go_to_lane(rank.number, "steps", 0)
        self._select(int(rank.steps.start[index]))
        self.action_choose()
        return True

    def prove(self, finding: Finding) -> None:
        focus = finding._focus
        rank = next((rank for rank in self.model if rank.number == focus.rank), None)
        if rank and focus.time > 0:
            groups = self.reading.run.groups
            track = "steps" if focus.group is None else f"group {groups[focus.group].label}"
            self._go_to_lane(rank.number, track, 0)
            self._select(int(rank.clock.to_common(focus.time)))
            self.action_choose()

    def search(self, needle: str, direction: int) -> bool:
        """The next event of that name in time, on the rank under the cursor."""
        rank, matches = self.row.rank, []
        after = int(self.row.lane.start[self._event]) + max(direction, 0)
        for track in rank.tracks:
            for depth, lane in enumerate(track.lanes):
                if len(starts := lane.starts_of(needle)):
                    at = int(starts.searchsorted(after)) - (direction < 0)
                    wraps, start = not 0 <= at < len(starts), int(starts[at % len(starts)])
                    matches.append((wraps, -start if direction < 0 else start, track.name, depth))
        if matches:
            _, start, name, depth = min(matches)
            self._unfolded |= {(rank.number, name)} if depth >= _FOLDED_DEPTH else set()
            self._go_to_lane(rank.number, name, depth)
            self._select(abs(start))
            self._show(self._window.showing(abs(start)))
        return bool(matches)

    def excerpt(self) -> Excerpt:
        window = None if self._window == self._whole else self._window
        return Excerpt(tuple(rank.number for rank in self.model), window=window)

    def action_zoom(self, factor: float) -> None:
        """Around the selected event if it is in view, so as not to dive into empty time."""
        lane, event, window = self.row.lane, self._event, self._window.showing(self._time)
        nearest = max(min(self._time, int(lane.end[event]) - 1), int(lane.start[event]))
        if window.showing(nearest) == window:
            self._select(nearest, event)
        self._show(window.zoomed(factor, self._time))

    def action_pan(self, direction: int) -> None:
        before = self._window
        self._show(before.moved(direction * before.length // 4))
        self._select(self._time + self._window.start - before.start)

    def action_whole(self) -> None:
        self._show(self._whole)

    def action_choose(self) -> None:
        lane = self.row.lane
        start, end = int(lane.start[self._event]), int(lane.end[self._event])
        self._select((start + end) // 2)
        self._show(time_axis.around(start, end))

    def action_step(self, direction: int) -> None:
        """At least one column on, or crossing a dense lane would take for ever."""
        lane, column = self.row.lane, self._window.length // self._columns(self._rows.line_width)
        beyond = int(lane.start.searchsorted(lane.start[self._event] + direction * column))
        event = max(self._event + 1, beyond) if direction > 0 else min(self._event - 1, beyond)
        event = max(min(event, len(lane.start) - 1), 0)
        self._select(int(lane.start[event]), event)
        if self._window.showing(self._time) != self._window:
            self._show(self._window.showing(self._time))

    def action_unfold(self) -> None:
        self._unfolded ^= {(self.row.rank.number, self.row.track)}
        self._lay_out()
        self._select(self._time)

    def action_waiting(self) -> None:
        self.post_message(Open("waiting"))

    def clicked(self, event: Lines.Clicked) -> None:
        if (time := self._time_at(event.x)) is not None:
            self._select(time)
        elif event.index != HEADER and not event.twice:
            self.action_unfold()

    def on_lines_wheeled(self, event: Lines.Wheeled) -> None:
        if event.zooms:
            self._select(self._time_at(event.x) or self._time)
            self.action_zoom(1.5**event.direction)
        else:
            self.action_pan(event.direction)

    def on_rows_moved(self) -> None:
        self.place.rank = self.row.rank.number
        self._select(self._time)

    def _lay_out(self, kept: _Key | None = None) -> None:
        """Lanes with nothing in view are left out, but for the cursor's and each rank's first."""
        was = self.row.key if self._lanes else None
        lanes = []
        for rank in self.model:
            for position, track in enumerate(rank.tracks):
                is_unfolded = (rank.number, track.name) in self._unfolded
                can_unfold, is_labelled = len(track.lanes) > _FOLDED_DEPTH, False
                for depth, lane in enumerate(track.lanes[: None if is_unfolded else _FOLDED_DEPTH]):
                    key, is_first = (rank.number, track.name, depth), not (position or depth)
                    if is_first or key in (was, kept) or lane.reaches_into(*self._window):
                        lanes.append(
                            _Row(
                                rank, track.name, depth, lane, is_first, can_unfold, not is_labelled
                            )
                        )
                        is_labelled = True
        self._lanes = lanes
        self._rows.show(len(lanes), self._draw_lane, header=True)
        if was and (index := self._index_of(*was)) is not None:
            self._rows.keep_on(index)

    def _index_of(self, number: int, track: str, depth: int) -> int | None:
        """Of that lane, or else of the nearest one above it in its track."""
        rows = enumerate(self._lanes)
        above = [at for at, row in rows if row.key[:2] == (number, track) and row.depth <= depth]
        return above[-1] if above else None

    def _go_to_lane(self, number: int, track: str, depth: int) -> None:
        self._lay_out((number, track, depth))
        if (index := self._index_of(number, track, depth)) is not None:
            self._rows.move_to(index)

    def _show(self, window: Window) -> None:
        self._window = window.within(self._whole)
        self._lay_out()
        self._title.redraw()

    def _select(self, time: int, event: int | None = None) -> None:
        self._time = time
        self._selected = None if event is None else (self.row.lane, event)
        self._rows.redraw_line(self._rows.cursor)
        self._details.redraw()

    def _label_width(self, width: int) -> int:
        return min(max(width // 4, 22), 36)

    def _columns(self, width: int) -> int:
        return max(width - self._label_width(width), 1)

    def _time_at(self, x: int) -> int | None:
        width = self._rows.line_width
        share = (x - self._label_width(width) + 0.5) / self._columns(width)
        return self._window.start + int(share * self._window.length) if share > 0 else None

    def _draw_lane(self, index: int, width: int) -> Text:
        room, columns = self._label_width(width), self._columns(width)
        if index == HEADER:
            ruler = time_axis.ruler(self._window, self._whole.start, columns)
            return Text.assemble(fit(Text("Rank Track", "bold"), room), ruler)
        row = self._lanes[index]
        style = ROLES.get(self.reading.roles.get(row.rank.number, ""), "bold")
        number = Text(f"{row.rank.number:<4} ", style if row.is_first_of_rank else MUTED)
        is_open = (row.rank.number, row.track) in self._unfolded
        sign = ("▾" if is_open else "▸") * row.can_unfold
        name = plain(sign + _short(row.track) if row.is_first_of_track else "")
        label = Text.assemble(number, name)
        selected = self._event if index == self._rows.cursor else None
        lane = time_axis.lane_line(row.lane, self._window.edges(columns), selected)
        return Text.assemble(fit(label, room - 1), " ", lane)

    def _draw_title(self, width: int, height: int) -> list[Text]:
        shown, total = name_ranks(rank.number for rank in self.model), len(self.reading.numbers)
        title = shown.capitalize() + (f" of {total:,} (r chooses)" * (len(self.model) < total))
        error = max(rank.clock.typical_error for rank in self.model) if self.model[1:] else 0
        clocks = Text(f"clocks within {duration(error)}" if 0 < error < np.inf else "", MUTED)
        clocks = Text("clocks not aligned", WARNING) if error == np.inf else clocks
        span = f"{duration(self._window.length)} of {duration(self._whole.length)}"
        return [fit(joined(Text(title, "bold"), span, clocks), width)]

    def _draw_details(self, width: int, height: int) -> list[Text]:
        row, event = self.row, self._event
        look = row.lane.looks[row.lane.look[event]]
        start, end = int(row.lane.start[event]), int(row.lane.end[event])
        length = duration(end - start) if end - start > 1 else "no duration in the input"
        length = "unfinished" if row.lane.is_open[event] else length
        began = time_axis.time_label(start - self._whole.start, self._window.length / 1000)
        details = dict(look.details)
        line = str(details.pop("line", "")).rpartition("/")[2]
        return [
            rule(look.name, width),
            fit(joined(length, f"at {began}", f"rank {row.rank.number}", row.track), width),
            fit(joined(*(f"{key} {value}" for key, value in details.items())), width),
            fit(plain(line, ACCENT), width),
        ]


def _short(track: str) -> str:
    if track.startswith("thread") and "(" in track:
        return track.partition("(")[2][:-1]
    return track.removeprefix("group ")
