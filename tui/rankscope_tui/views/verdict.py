"""The job's pulse, and the findings, each with its evidence and its source lines."""

from collections.abc import Iterator
from typing import Any, ClassVar

from rich.text import Text
from textual import events
from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from rankscope.core.model.finding import Finding, Kind, Location, whereabouts
from rankscope.core.model.run import Run
from rankscope.core.text import counted, name_ranks
from rankscope_sanitizer.memory.states import DeviceSnapshot
from rankscope_tui import code
from rankscope_tui.attempt_text import finding_line
from rankscope_tui.looks import GOOD, MUTED, ROLES, SEVERITIES, WARNING, fit, joined, plain, rule
from rankscope_tui.models.pulse import Pulse, pulse
from rankscope_tui.pulse_text import pulse_lines
from rankscope_tui.reading import Excerpt, Reading
from rankscope_tui.views.base import FindingInView, Open, OpenAttempt, View
from rankscope_tui.widgets.lines import Lines
from rankscope_tui.widgets.panel import Panel
from rankscope_tui.widgets.rows import Rows
from rankscope_tui.wrapping import wrapped

_MOST_LOCATIONS = 8
_MOST_MACHINES = 4
_STEPS_BEFORE = 2
_PROVEN_BY_A_LINE = (Kind.NAN, Kind.RACE, Kind.DRIFT, Kind.RESOURCE_LEAK, Kind.TRAINING_BUG)
_LINES_PER_PLOT_ROW = 12


class VerdictView(View[Pulse]):
    DEFAULT_CSS = """
    VerdictView #findings { height: auto; max-height: 25%; }
    """
    HAS_STEPS = False
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "choose", "Proof", tooltip="Go to the place that proves the finding"),
        Binding("enter", "open_pulse", "Look", tooltip="Go to a still rank, or to the steps"),
        Binding("o", "source", "Source", tooltip="Open the finding's line"),
        Binding("space", "read(1)", "More", tooltip="Scroll the evidence down"),
        Binding("b", "read(-1)", "Scroll the evidence up", show=False),
    ]

    def parts(self) -> ComposeResult:
        self._pulse = Panel(self._draw_pulse)
        self._list, self._details = Rows("findings"), Lines()
        yield from (self._pulse, self._list)
        yield from (Panel(lambda width, _: [rule("", width)]), self._details)

    @property
    def finding(self) -> Finding | None:
        return self.reading.findings[self._list.cursor] if self.reading.findings else None

    def prepare(self, reading: Reading, wanted: Any) -> Pulse:
        return reading.derived(pulse, reading.began)

    def present(self) -> None:
        findings = self.reading.findings
        self._list.show(len(findings), self._draw_finding)
        in_view = [at for at, finding in enumerate(findings) if finding is self.reading.finding]
        self._list.keep_on(next(iter(in_view), 0))
        self._list.display = bool(findings)
        self.take_focus()
        self.refresh_bindings()
        self.on_resize()

    def take_focus(self) -> None:
        if not self.ready:
            super().take_focus()
        elif self.display and (self.screen.focused is not self._details or not self.finding):
            self.screen.set_focus(self._list if self.finding else self._details)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        return self.ready and (action == "open_pulse") != bool(self.reading.findings)

    def go_to_step(self, step: int) -> bool:
        findings = enumerate(self.reading.findings)
        return self._list.move_to_match([at for at, finding in findings if finding.step == step], 0)

    def search(self, needle: str, direction: int) -> bool:
        texts = (
            " ".join([finding.kind, finding.summary, *finding.evidence, finding.advice]).lower()
            for finding in self.reading.findings
        )
        matches = [index for index, text in enumerate(texts) if needle in text]
        return self._list.move_to_match(matches, direction)

    def excerpt(self) -> Excerpt:
        step = self.finding.step if self.finding else None
        steps = None if step is None else tuple(range(max(step - _STEPS_BEFORE, 0), step + 2))
        return Excerpt(self.place.chosen or None, steps)

    def action_choose(self) -> None:
        finding = self.finding
        if finding is None:
            return
        if finding._focus.attempt:
            self.post_message(OpenAttempt(finding._focus.attempt))
        elif view := proving_view(self.reading.run, finding):
            self.post_message(Open(view, finding))
        else:
            self.action_source()

    def action_open_pulse(self) -> None:
        """The line of a rank that stands still, or else the steps."""
        if self.model.still and self.reading.is_live:
            self.place.rank = self.model.still[0].ranks[0]
            self.post_message(Open("stacks"))
        elif self.model.curve:
            self.post_message(Open("steps"))

    def on_click(self, event: events.Click) -> None:
        if event.widget is self._pulse:
            self.action_open_pulse()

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
        if self.finding:
            self.post_message(FindingInView(self.finding))
        self._details.scroll_to_line(0)
        self._show_details()

    def on_resize(self) -> None:
        if self.ready:
            self._pulse.styles.height = len(self._draw_pulse(self.app.size.width - 2, 0))
            self._pulse.redraw()
            self._show_details()

    def _show_details(self) -> None:
        finding, width = self.finding, (self.size.width or self.app.size.width) - 4
        lines = list(_details(self.reading, finding, width)) if finding else []
        if self.reading.headline:
            lines += [Text()] if lines else []
            for detail in self.reading.headline[2]:
                lines += wrapped(detail, width, MUTED)
        if not finding:
            lines += wrapped(
                "The other screens show what was recorded. Press ? for the keys.", width
            )
        self._details.show_texts(lines)

    def _draw_pulse(self, width: int, height: int) -> list[Text]:
        rows = max(self.app.size.height // _LINES_PER_PLOT_ROW, 1)
        rows *= 1 if self.reading.findings else 3
        headline = self._headline().wrap(self.app.console, max(width, 1))
        return [*pulse_lines(self.model, self.reading.is_live, width, rows), *headline]

    def _headline(self) -> Text:
        reading = self.reading
        severities = [finding.severity for finding in reading.findings]
        parts: list[Text | str] = [
            Text(counted(severities.count(severity), noun), SEVERITIES[severity][1])
            for severity, noun in (("error", "error"), ("warning", "warning"), ("info", "note"))
            if severity in severities
        ]
        if reading.headline:
            text, is_good, _ = reading.headline
            style = f"bold {GOOD}" if is_good else WARNING
            parts.insert(0, plain(f"{'✓' if is_good else '!'} {text.removesuffix('.')}", style))
        else:
            parts += [counted(len(reading.run.ranks), "rank"), *reading.run.formats]
        if reading.attempts > 1:
            parts.insert(0, Text(f"Attempt {reading.attempt} of {reading.attempts}", "bold"))
        return joined(*parts)

    def _draw_finding(self, index: int, width: int) -> Text:
        return fit(finding_line(self.reading.findings[index]), width)


def proving_view(run: Run, finding: Finding) -> str | None:
    """None if the finding's own line is the best proof that there is."""
    focus, has_stack = finding._focus, any(at.stack for at in finding.locations)
    blamed = [run.ranks[rank] for rank in finding.culprits or finding.suspects if rank in run.ranks]
    if finding.kind in (Kind.STALL, Kind.CRASH) and any(
        rank.threads or rank.ending.stack for rank in blamed
    ):
        return "stacks"
    focused = run.ranks.get(-1 if focus.rank is None else focus.rank)
    if finding.kind in (Kind.CRASH, Kind.HINT) and focused and focused.facts.of(DeviceSnapshot):
        return "memory"
    if finding.kind in (Kind.MISMATCH, Kind.DEADLOCK, Kind.STALL, Kind.HANG, Kind.CRASH):
        if focus.group is not None and focus.rank in run.ranks:
            return "collectives"
        return "stacks" if has_stack and any(rank.threads for rank in run) else "ranks"
    if finding.kind in _PROVEN_BY_A_LINE and finding.locations:
        return None
    by_kind = {"leak": "memory", "straggler": "waiting", "gap": "ranks", "spike": "steps"}
    return by_kind.get(finding.kind, "timeline" if focused else None)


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
    if finding._focus.attempt:
        yield from wrapped("Enter switches to that attempt, and A to any other.", width, GOOD)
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
