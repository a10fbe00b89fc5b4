"""Each rank's memory over the whole run, and the lines that hold it and grow."""

from typing import ClassVar, NamedTuple

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from rankscope.core.model.finding import Finding, Kind
from rankscope.core.model.run import Rank, Run
from rankscope.core.model.tables import HOST_DEVICE
from rankscope.core.text import byte_size, duration
from rankscope_sanitizer.memory.overview import Line, memory_overview
from rankscope_tui import code, plots
from rankscope_tui.looks import BAD, MUTED, ROLES, fit, joined, plain, rule
from rankscope_tui.plots import Profile
from rankscope_tui.reading import Excerpt, Reading
from rankscope_tui.views.base import RANK_KEYS, NothingToShow, View
from rankscope_tui.widgets.panel import Panel
from rankscope_tui.widgets.table import Column, Table

_AXIS = 10
_MOST_COMPARED = 8


class RankMemory(NamedTuple):
    number: int
    curves: dict[str, Profile]
    lines: tuple[Line, ...]
    moment: str


class Memory(NamedTuple):
    own: RankMemory
    compared: list[RankMemory]


class MemoryView(View[Memory]):
    DEFAULT_CSS = """
    MemoryView #plot { height: 58%; }
    MemoryView.-no-history #plot { height: 3; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "choose", "Source", tooltip="Open the line's stack and source"),
        Binding("c,right,l", "curve(1)", "Curve", tooltip="Next curve: reserved, resident, ..."),
        Binding("left,h", "curve(-1)", "Previous curve", show=False),
        RANK_KEYS,
    ]

    def parts(self) -> ComposeResult:
        self._curve = ""
        self._plot, self._table = Panel(self._draw_plot, "plot"), Table[Line]()
        self._caption = Panel(self._draw_caption)
        yield from (self._plot, self._caption, self._table)

    def wanted(self, reading: Reading) -> tuple[int, ...]:
        others = [one for one in self.place.ranks_to_compare(reading) if one != self.place.rank]
        return self.place.rank, *others[: _MOST_COMPARED - 1]

    def prepare(self, reading: Reading, wanted: tuple[int, ...]) -> Memory:
        ranks = (reading.run.ranks[number] for number in wanted if number in reading.run.ranks)
        found = [reading.derived(_rank_memory, rank) for rank in ranks]
        if found and (found[0].curves or found[0].lines):
            return Memory(found[0], sorted(found, key=lambda one: one.number))
        raise NothingToShow(
            f"The input has no memory figures for rank {wanted[0]}.\n\n"
            "Record the job: rankscope run -- COMMAND\n"
            "Or open a CUDA memory snapshot, or a trace taken with profile_memory=True."
        )

    def present(self) -> None:
        own = self.model.own
        if self._curve not in own.curves:
            self._curve = next(iter(own.curves), "")
        self.set_class(not own.curves, "-no-history")
        self._table.fill(self._columns(), own.lines, lambda line: (line.frame, line.device))
        self._plot.redraw()
        self._caption.redraw()

    def prove(self, finding: Finding) -> None:
        frames = [at.frame for at in finding.locations]
        lines = enumerate(self._table.items)
        at, line = next(((at, one) for at, one in lines if one.frame in frames[:1]), (0, None))
        self._table.move_to(at)
        if line is None:  # what grows is not a tensor
            name = "resident" if finding.kind == Kind.LEAK else ""
        else:
            name = "host tensors" if line.device == HOST_DEVICE else f"GPU {line.device} allocated"
        self._curve = name if name in self.model.own.curves else self._curve
        self._plot.redraw()

    def search(self, needle: str, direction: int) -> bool:
        return self._table.search(needle, direction)

    def excerpt(self) -> Excerpt:
        return Excerpt(self.place.chosen or (self.model.own.number,))

    def action_choose(self) -> None:
        if line := self._table.current:
            number = self.model.own.number
            self.open_source(line.stack, number, f"rank {number}", line.frame)

    def action_curve(self, direction: int) -> None:
        if names := list(self.model.own.curves):
            self._curve = names[(names.index(self._curve) + direction) % len(names)]
            self._plot.redraw()

    def _columns(self) -> list[Column[Line]]:
        recorded_at = code.last_seen(self.reading.run, self.model.own.number)

        def where(line: Line) -> Text:
            if line.frame is None:
                return Text("no line: before the recording, or on a native thread", MUTED)
            return code.frame_with_source(line.frame, recorded_at)

        def growth(line: Line) -> Text:
            return Text(f"+{byte_size(line.bytes_per_step)}" if line.bytes_per_step else "", BAD)

        def device(line: Line) -> str:
            return "host" if line.device == HOST_DEVICE else f"GPU {line.device}"

        grows = any(line.bytes_per_step for line in self.model.own.lines)
        return [
            *([Column("Per step", 10, growth, lambda line: line.bytes_per_step)] if grows else []),
            Column("Held", 8, lambda line: byte_size(line.bytes), lambda line: line.bytes),
            Column("Blocks", 7, lambda line: f"{line.blocks:,}", lambda line: line.blocks),
            Column("On", 5, device),
            Column("Line", 20, where, grows=True),
        ]

    def _draw_caption(self, width: int, height: int) -> list[Text]:
        own = self.model.own
        if not own.lines:
            return [rule(Text("The input does not say which lines hold the memory", MUTED), width)]
        return [rule(f"What rank {own.number}'s lines held {own.moment}", width)]

    def _draw_plot(self, width: int, height: int) -> list[Text]:
        own, room = self.model.own, max(width - _AXIS, 1)
        if not (curve := own.curves.get(self._curve)):
            return [
                Text("The input has no history of the memory.", "bold"),
                Text("Before a snapshot, call torch.cuda.memory._record_memory_history()."),
            ]
        compared = [one for one in self.model.compared if self._curve in one.curves]
        compared = compared[: height // 3] if compared[1:] else []
        peak = int(curve.values.max())
        top = max([peak, *(int(one.curves[self._curve].values.max()) for one in compared)])
        title = joined(
            plain(f"Rank {own.number}, {curve.name}", "bold"),
            f"peak {_amount(curve, peak)}",
            f"last {_amount(curve, curve.last)}",
            Text(f"curve {[*own.curves].index(curve.name) + 1} of {len(own.curves)}", MUTED),
        )
        rows = max(height - 2 - len(compared), 1)
        labels = {rows - 1: "0", 0: _amount(curve, top)}
        lines = [
            Text.assemble(fit(Text(f"{labels.get(at, '')} │", MUTED), _AXIS, right=True), line)
            for at, line in enumerate(plots.area(curve, top, room, rows, "blue"))
        ]
        sparks = [self._spark(one, top, room) for one in compared]
        return [fit(title, width), *lines, _time_axis(curve, room), *sparks]

    def _spark(self, memory: RankMemory, top: int, room: int) -> Text:
        style = ROLES.get(self.reading.roles.get(memory.number, ""), MUTED)
        sign = "▶" * (memory.number == self.model.own.number)
        name = f"rank {memory.number}" if memory.number < 1000 else memory.number
        label = fit(Text(f"{sign}{name} ", style), _AXIS, right=True)
        curve = memory.curves[self._curve]  # below full height, or the rows would run together
        return Text.assemble(label, *plots.area(curve, top * 4 // 3, room, 1, style))


def _rank_memory(run: Run, rank: Rank) -> RankMemory:
    overview = memory_overview(run, rank)
    curves = {one.name: plots.profile_of(one) for one in overview.curves if one.values[1:].size}
    return RankMemory(rank.number, curves, overview.lines, overview.moment)


def _amount(curve: Profile, value: int) -> str:
    return byte_size(value) if curve.in_bytes else f"{value:,}"


def _time_axis(curve: Profile, room: int) -> Text:
    first, last = (f"step {step}" if step >= 0 else "" for step in curve.steps[[0, -1]].tolist())
    length = f" {duration(curve.length_ns)} " if curve.length_ns else ""
    middle = length.center(max(room - len(first) - len(last) - 2, 0), "─")
    return Text(f"{'└':>{_AXIS}}{first:─<1} {middle} {last}".replace("─ ─", "───"), MUTED)
