"""Where every rank is now, as one tree."""

from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from rankscope.core.model.finding import Finding
from rankscope.core.model.frames import Frame, user_frame
from rankscope.core.model.process import Fate
from rankscope.core.text import name_ranks
from rankscope_tui import code
from rankscope_tui.code import Hidden
from rankscope_tui.looks import MUTED, ROLES, cut_line, joined, plain, rule, state_label
from rankscope_tui.models.stack_tree import Heading, TreeLine, stack_tree
from rankscope_tui.reading import Excerpt, Reading
from rankscope_tui.views.base import NothingToShow, Open, View
from rankscope_tui.widgets.panel import Panel
from rankscope_tui.widgets.rows import Rows


class StacksView(View[list[TreeLine]]):
    DEFAULT_CSS = "StacksView Panel { height: 28%; max-height: 12; }"
    WITHOUT_DATA = ("flame",)
    HAS_STEPS = False
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "choose", "Source", tooltip="Open the stack and its source"),
        Binding("f", "flame", "Flame", tooltip="Flame view of the stack samples"),
        Binding("a", "all_frames", "All frames", tooltip="Show or fold library frames"),
    ]

    def parts(self) -> ComposeResult:
        self._all_frames = False
        self._was_on: TreeLine | None = None
        self._rows, self._source = Rows(), Panel(self._draw_source)
        yield from (self._rows, self._source)

    @property
    def line(self) -> TreeLine:
        return self.model[self._rows.cursor]

    def wanted(self, reading: Reading) -> bool:
        return self._all_frames

    def prepare(self, reading: Reading, wanted: bool) -> list[TreeLine]:
        if lines := stack_tree(reading, wanted):
            return lines
        fates = {rank.ending.fate for rank in reading.run}
        if fates and fates <= {Fate.EXITED, Fate.DETACHED}:
            raise NothingToShow(
                "Every rank has ended, so none has a stack.\n\n"
                "Press f to see where their time went."
            )
        raise NothingToShow(
            "The input does not say where the ranks stand.\n\n"
            "Record the job: rankscope run -- COMMAND\nFor a job that is running: rankscope stacks"
        )

    def present(self) -> None:
        self._rows.show(len(self.model), self._draw_line)
        if was := self._was_on:
            index = self._find(was.rank, _frame_of(was), was.section, was.content)
            self._rows.keep_on(self._rows.cursor if index is None else index)
        self.follow_place()
        self._source.redraw()

    def follow_place(self) -> None:
        if not self._was_on or self.place.rank not in self.line.ranks:
            leaves = [line for line in self.model if self._is_of(line, self.place.rank)]
            index = self._find(self.place.rank, user_frame(leaves[-1].stack)) if leaves else None
            self._rows.move_to(self._rows.cursor if index is None else index)
        self._was_on = self.line

    def prove(self, finding: Finding) -> None:
        for at in finding.locations[:1]:
            for section in dict.fromkeys(line.section for line in self.model):
                if at.ranks and (index := self._find(at.ranks[0], at.frame, section)) is not None:
                    self._rows.move_to(index)
                    return

    def search(self, needle: str, direction: int) -> bool:
        return self._rows.move_to_next(
            lambda at: needle in self._searched(self.model[at]).lower(), direction
        )

    def excerpt(self) -> Excerpt:
        return Excerpt(self.place.chosen or tuple(sorted(self.line.ranks)))

    def action_choose(self) -> None:
        line = self.line
        self.open_source(line.stack, line.rank, name_ranks(line.ranks), _frame_of(line))

    def action_flame(self) -> None:
        self.post_message(Open("flame"))

    def action_all_frames(self) -> None:
        self._all_frames = not self._all_frames
        self.update()

    def on_rows_moved(self) -> None:
        self._was_on = self.line
        if self.place.rank not in self.line.ranks:
            self.place.rank = self.line.rank
        self._source.redraw()

    @staticmethod
    def _is_of(line: TreeLine, rank: int, section: str = "main thread") -> bool:
        return line.section == section and rank in line.ranks

    def _find(
        self, rank: int, frame: Frame | None, section: str = "main thread", content: object = None
    ) -> int | None:
        lines = [
            (at, line) for at, line in enumerate(self.model) if self._is_of(line, rank, section)
        ]
        same = [at for at, line in lines if line.content == content]
        place = frame[:2] if frame else None
        same = same or [at for at, line in lines if place in [shown[:2] for shown in _frames(line)]]
        return same[-1] if same else None

    def _searched(self, line: TreeLine) -> str:
        return " ".join([self._text(line).plain, *map(str, _frames(line))])

    def _text(self, line: TreeLine) -> Text:
        content = line.content
        if isinstance(content, Heading):
            title = plain(content.title, ROLES.get(content.role, "bold"))
            role = Text(content.role, ROLES.get(content.role, ""))
            return joined(title, *map(state_label, content.states), role)
        if isinstance(content, Frame) and content.is_user_code:
            return code.frame_with_source(content, code.last_seen(self.reading.run, line.rank))
        return code.frame_label(content)

    def _draw_line(self, index: int, width: int) -> Text:
        line = self.model[index]
        prefix = line.prefix[-width // 2 :]
        return Text.assemble((prefix, MUTED), cut_line(self._text(line), width - len(prefix)))

    def _draw_source(self, width: int, height: int) -> list[Text]:
        frame = _frame_of(self.line) or self.line.stack[0]
        lines = code.excerpt(frame, code.last_seen(self.reading.run, self.line.rank), height - 1)
        return [rule(code.frame_label(frame), width), *(lines or [code.why_no_source(frame)])]


def _frames(line: TreeLine) -> tuple[Frame, ...]:
    if isinstance(line.content, Hidden):
        return line.content.frames
    return (line.content,) if isinstance(line.content, Frame) else ()


def _frame_of(line: TreeLine) -> Frame | None:
    return next(iter(_frames(line)), None) or user_frame(line.stack)
