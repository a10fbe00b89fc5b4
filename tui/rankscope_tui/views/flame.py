"""The stack samples as a flame graph, with the outermost frame on top."""

from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from rankscope.core.model.tables import SAMPLE_PERIOD_NS
from rankscope.core.source_lines import source_line
from rankscope.core.text import counted, duration, name_ranks
from rankscope_tui import code
from rankscope_tui.looks import MUTED, WARNING, bar, fit, joined, plain, rule
from rankscope_tui.models.flame import Node, flame
from rankscope_tui.reading import Excerpt, Reading
from rankscope_tui.views.base import RANK_KEYS, NothingToShow, Open, View
from rankscope_tui.widgets.lines import Lines
from rankscope_tui.widgets.panel import Panel
from rankscope_tui.widgets.rows import Rows

Wanted = tuple[tuple[int, ...], bool, int | None]


class FlameView(View[Node]):
    DEFAULT_CSS = "FlameView #details { height: 3; }"
    WITHOUT_DATA = ("tree", "all_ranks", "whole")
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "choose", "Source", tooltip="Open the stack and its source"),
        Binding("plus,equals_sign", "zoom(1)", "Zoom", key_display="+ -", tooltip="Zoom in, out"),
        Binding("minus", "zoom(-1)", show=False),
        Binding("f", "tree", "Tree", tooltip="Back to where the ranks are now"),
        Binding("m", "all_ranks", "Merge ranks", tooltip="One rank, or all chosen ranks"),
        Binding("a", "all_frames", "Show or leave out library frames", show=False),
        Binding("left,h", "sideways(-1)", "Previous and next frame", show=False),
        Binding("right,l", "sideways(1)", "Previous and next frame", show=False),
        Binding("0", "whole", "Show all steps again, after /step", show=False),
        RANK_KEYS,
    ]

    def parts(self) -> ComposeResult:
        self._all_frames = self._merged = False
        self._step: int | None = None
        self._top = self._node = Node(None, None)
        self._levels: list[list[Node]] = []
        self._title, self._rows = Panel(self._draw_title), Rows()
        self._details = Panel(self._draw_details, "details")
        yield from (self._title, self._rows, self._details)

    def wanted(self, reading: Reading) -> Wanted:
        merged = self.place.chosen or tuple(reading.numbers)
        return merged if self._merged else (self.place.rank,), self._all_frames, self._step

    def prepare(self, reading: Reading, wanted: Wanted) -> Node:
        root = flame(reading.run, *wanted)
        if not root.count and wanted[2] is not None:
            raise NothingToShow(
                f"No stack sample fell into step {wanted[2]}.\n\n0 shows all steps."
            )
        if not root.count:
            raise NothingToShow(
                f"The input has no stack samples of {name_ranks(wanted[0])}.\n\n"
                "Record the job: rankscope run -- COMMAND"
            )
        return root

    def present(self) -> None:
        self._top = self._counterpart(self._top)
        self._select(self._counterpart(self._node), lay_out=True)

    def go_to_step(self, step: int) -> bool:
        self._step = step
        self.update()
        return True

    def action_whole(self) -> None:
        self._step = None
        self.update()

    def search(self, needle: str, direction: int) -> bool:
        nodes = list(self.model.walk())
        at = nodes.index(self._node)
        order = nodes[at + direction :] + nodes[: at + direction]
        if direction < 0:
            order = (nodes[at:] + nodes[:at])[::-1]
        match = next(
            (node for node in order if node.frame and needle in str(node.frame).lower()), None
        )
        if match:
            if not any(match in level for level in self._levels):
                self._top = match
            self._select(match, lay_out=True)
        return match is not None

    def excerpt(self) -> Excerpt:
        return Excerpt(self.wanted(self.reading)[0])

    def action_choose(self) -> None:
        ranks = self.wanted(self.reading)[0]
        self.open_source(self._node.stack, ranks[0], name_ranks(ranks), self._node.frame)

    def action_zoom(self, direction: int) -> None:
        wider = [node for node in self._top.path() if node.count > self._top.count]
        self._top = self._node if direction > 0 else wider[-1] if wider else self.model
        self._select(self._node, lay_out=True)

    def action_sideways(self, direction: int) -> None:
        level = self._levels[self._node.depth]
        self._select(level[max(min(level.index(self._node) + direction, len(level) - 1), 0)])

    def action_tree(self) -> None:
        self.post_message(Open("stacks"))

    def action_all_ranks(self) -> None:
        self._merged = not self._merged
        self.update()

    def action_all_frames(self) -> None:
        self._all_frames = not self._all_frames
        self.update()

    def clicked(self, event: Lines.Clicked) -> None:
        for node in self._levels[event.index]:
            if event.x in range(*self._extent(node, self._rows.line_width)):
                self._select(node)

    def on_rows_moved(self) -> None:
        depth = self._rows.cursor
        if depth <= self._node.depth:
            self._select(self._node.path()[depth])
        else:
            level = self._levels[depth]
            self._select(next((node for node in level if self._node in node.path()), level[0]))

    def on_resize(self) -> None:
        if self.ready:
            self._select(self._node, lay_out=True)

    def _counterpart(self, old: Node) -> Node:
        node = self.model
        for step in old.path():
            node = node.children.get(step.frame, node) if step.frame else node
        return node

    def _select(self, node: Node, *, lay_out: bool = False) -> None:
        if lay_out:
            self._levels = [[shown] for shown in self._top.path()[:-1]]
            for shown in self._top.walk(self._top.count / max(self.app.size.width - 3, 1)):
                self._levels += [[]] if shown.depth == len(self._levels) else []
                self._levels[shown.depth].append(shown)
            self._rows.show(len(self._levels), self._draw_level)
            self._title.redraw()
        drawn = (
            shown
            for shown in node.path()[: len(self._levels)]
            if shown in self._levels[shown.depth]
        )
        before, self._node = self._node, list(drawn)[-1]
        self._rows.move_to(self._node.depth, centre=False)
        for depth in {before.depth, self._node.depth}:
            self._rows.redraw_line(depth)
        self._details.redraw()

    def _extent(self, node: Node, width: int) -> tuple[int, int]:
        left = (node.offset - self._top.offset) * width // self._top.count
        right = (node.offset + node.count - self._top.offset) * width // self._top.count
        return max(left, 0), min(right, width)

    def _draw_level(self, depth: int, width: int) -> Text:
        line = Text()
        for node in self._levels[depth]:
            left, right = self._extent(node, width)
            frame = node.frame
            label = f"{frame.function} {frame.file_name}:{frame.line}" if frame else "all samples"
            line.append(" " * (left - line.cell_len))
            muted = not (frame and frame.is_user_code)
            line.append_text(bar(label, right - left, selected=node is self._node, muted=muted))
        return line

    def _draw_title(self, width: int, height: int) -> list[Text]:
        title = Text(f"Stack samples of {name_ranks(self.wanted(self.reading)[0])}", "bold")
        zoom = f"zoomed to {self._top.count / self.model.count:.1%}" if self._top.parent else ""
        step = Text("" if self._step is None else f"only step {self._step} (0 shows all)", WARNING)
        return [fit(joined(title, "main thread", step, zoom), width)]

    def _draw_details(self, width: int, height: int) -> list[Text]:
        node, frame = self._node, self._node.frame
        in_itself = node.count - sum(child.count for child in node.children.values())
        figures = joined(
            f"{node.count / self.model.count:.1%} of the time",
            f"{in_itself / self.model.count:.1%} in itself",
            counted(node.count, "sample"),
            f"about {duration(node.count * SAMPLE_PERIOD_NS)}",
        )
        recorded_at = code.last_seen(self.reading.run, self.place.rank)
        return [
            rule(code.frame_label(frame) if frame else "all samples", width),
            figures,
            plain(source_line(frame, recorded_at) if frame else "", MUTED),
        ]
