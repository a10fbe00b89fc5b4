"""The findings, each with its evidence and its source lines."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from rankscope.core.model.finding import Finding, Kind, Location, title_of, whereabouts
from rankscope.core.model.run import Run
from rankscope.core.text import counted, name_ranks
from rankscope_sanitizer.memory.states import DeviceSnapshot
from rankscope_tui import code
from rankscope_tui.looks import GOOD, ROLES, SEVERITIES, fit, joined, plain, rule
from rankscope_tui.reading import Excerpt, Reading
from rankscope_tui.views.base import Open, View
from rankscope_tui.widgets.lines import Lines
from rankscope_tui.widgets.panel import Panel
from rankscope_tui.widgets.rows import Rows
from rankscope_tui.wrapping import wrapped

_MOST_LOCATIONS = 8
_MOST_MACHINES = 4
_STEPS_BEFORE = 2


class VerdictView(View[Sequence[Finding]]):
    DEFAULT_CSS = """
    VerdictView #findings { height: auto; max-height: 25%; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "choose", "Proof", tooltip="Go to the place that proves the finding"),
        Binding("o", "source", "Source", tooltip="Open the finding's line"),
        Binding("space", "read(1)", "More", tooltip="Scroll the evidence down"),
        Binding("b", "read(-1)", "Scroll the evidence up", show=False),
    ]

    def parts(self) -> ComposeResult:
        self._headline = Panel(self._draw_headline)
        self._list, self._details = Rows("findings"), Lines()
        self._was_on: tuple[str, tuple[int, ...]] | None = None
        yield from (self._headline, self._list, Panel(lambda width, _: [rule("", width)]))
        yield self._details

    @property
    def finding(self) -> Finding | None:
        return self.model[self._list.cursor] if self.model else None

    def prepare(self, reading: Reading, wanted: Any) -> Sequence[Finding]:
        return reading.findings

    def present(self) -> None:
        keys = [(one.kind, one.culprits) for one in self.model]
        self._list.show(len(keys), self._draw_finding)
        if keys[self._list.cursor : self._list.cursor + 1] != [self._was_on]:
            self._list.keep_on(keys.index(self._was_on) if self._was_on in keys else 0)
        self._headline.redraw()
        self.refresh_bindings()
        self._show_details()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        return self.ready and bool(self.model)

    def search(self, needle: str, direction: int) -> bool:
        texts = (
            " ".join([one.kind, one.summary, *one.evidence, one.advice]).lower()
            for one in self.model
        )
        matches = [index for index, text in enumerate(texts) if needle in text]
        return self._list.move_to_match(matches, direction)

    def excerpt(self) -> Excerpt:
        step = self.finding.step if self.finding else None
        steps = None if step is None else tuple(range(max(step - _STEPS_BEFORE, 0), step + 2))
        return Excerpt(self.place.chosen or None, steps)

    def action_choose(self) -> None:
        if finding := self.finding:
            if view := proving_view(self.reading.run, finding):
                self.post_message(Open(view, finding))
            else:
                self.action_source()

    def action_source(self) -> None:
        if self.finding and self.finding.locations:
            at = self.finding.locations[0]
            rank = at.ranks[0] if at.ranks else -1
            self.open_source(at.stack or (at.frame,), rank, name_ranks(at.ranks), at.frame)
        else:
            self.notify(
                "This finding names no line. Its evidence is all that there is.", severity="warning"
            )

    def action_read(self, direction: int) -> None:
        self._details.action_move(direction * max(self._details.page - 2, 1))

    def on_rows_moved(self) -> None:
        self._details.scroll_to_line(0)
        self._show_details()

    def on_resize(self) -> None:
        if self.ready:
            self._show_details()

    def _show_details(self) -> None:
        finding, width = self.finding, (self.size.width or self.app.size.width) - 4
        self._was_on = (finding.kind, finding.culprits) if finding else None
        if finding:
            self._details.show_texts(list(_details(self.reading, finding, width)))
        else:
            advice = "The other screens show what was recorded. Press ? for the keys."
            self._details.show_texts(wrapped(advice, width))

    def _draw_headline(self, width: int, height: int) -> list[Text]:
        run, severities = self.reading.run, [one.severity for one in self.model]
        counts = [
            Text(counted(severities.count(severity), noun), SEVERITIES[severity][1])
            for severity, noun in (("error", "error"), ("warning", "warning"), ("info", "note"))
            if severity in severities
        ]
        if "error" not in severities:
            found = "No error" if "warning" in severities else "No problem"
            counts.insert(0, Text(f"✓ {found} found", f"bold {GOOD}"))
        return [fit(joined(*counts, counted(len(run.ranks), "rank"), *run.formats), width)]

    def _draw_finding(self, index: int, width: int) -> Text:
        finding = self.model[index]
        sign, style = SEVERITIES[finding.severity]
        title = Text(f"{sign} {title_of(finding)}  ", style)
        return fit(Text.assemble(title, plain(finding.summary)), width)


def proving_view(run: Run, finding: Finding) -> str | None:
    """None if the finding's own line is the best proof that there is."""
    focus, has_stack = finding._focus, any(at.stack for at in finding.locations)
    blamed = [run.ranks[one] for one in finding.culprits or finding.suspects if one in run.ranks]
    if finding.kind in (Kind.STALL, Kind.CRASH) and any(
        rank.threads or rank.ending.stack for rank in blamed
    ):
        return "stacks"
    own = run.ranks.get(-1 if focus.rank is None else focus.rank)
    if finding.kind in (Kind.CRASH, Kind.HINT) and own and own.facts.of(DeviceSnapshot):
        return "memory"
    if finding.kind in (Kind.MISMATCH, Kind.DEADLOCK, Kind.STALL, Kind.HANG, Kind.CRASH):
        if focus.group is not None and focus.rank in run.ranks:
            return "collectives"
        return "stacks" if has_stack and any(rank.threads for rank in run) else "ranks"
    if finding.kind in (Kind.NAN, Kind.RACE, Kind.DRIFT, Kind.RESOURCE_LEAK) and finding.locations:
        return None
    by_kind = {"leak": "memory", "straggler": "waiting", "gap": "ranks"}
    return by_kind.get(finding.kind, "timeline" if own else None)


def _details(reading: Reading, finding: Finding, width: int) -> Iterator[Text]:
    yield from wrapped(finding.summary, width, "bold")
    if finding.evidence:
        yield Text()
    for line in finding.evidence:
        yield from wrapped(line, width, hang=True)
    placed = whereabouts(finding)
    if placed or finding.advice:
        yield Text()
    for sentence in placed[:_MOST_MACHINES]:
        yield from wrapped(sentence, width)
    for line in finding.advice.splitlines():
        yield from wrapped(line, width, GOOD)
    for location in finding.locations[:_MOST_LOCATIONS]:
        yield Text()
        yield from _location(reading, finding, location, width)


def _location(reading: Reading, finding: Finding, at: Location, width: int) -> Iterator[Text]:
    sides = (("culprit", finding.culprits), ("suspect", finding.suspects))
    role = next((role for role, ranks in sides if at.ranks and {*at.ranks} <= {*ranks}), "")
    who = Text(name_ranks(at.ranks) + (f" ({role})" if role else ""), ROLES.get(role, "bold"))
    yield rule(joined(who if at.ranks else None, code.frame_label(at.frame)), width)
    recorded_at = code.last_seen(reading.run, at.ranks[0]) if at.ranks else 0
    yield from code.excerpt(at.frame, recorded_at, 5) or [code.why_no_source(at.frame)]
