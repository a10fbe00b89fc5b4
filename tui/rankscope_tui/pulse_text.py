"""The pulse of a job, as the lines at the top of the first screen."""

from rich.text import Text

from rankscope.core.text import byte_size, capitalized, duration, name_ranks
from rankscope_tui import plots
from rankscope_tui.code import frame_label
from rankscope_tui.looks import BAD, MUTED, cut_line, fit, joined, plain
from rankscope_tui.models.pulse import Pulse, StillRanks
from rankscope_tui.models.step_curves import StepCurve, number

_MOST_STANDSTILLS = 2
_LATE_AFTER_STEPS = 3


def pulse_lines(pulse: Pulse, is_live: bool, width: int, plot_height: int) -> list[Text]:
    lines = [_progress(pulse, is_live), _load(pulse, is_live)]
    lines = [fit(line, width) for line in lines if line]
    if pulse.curve:
        lines += _plot(pulse.curve, width, plot_height)
    if is_live:
        shown = pulse.still[:_MOST_STANDSTILLS]
        lines += [_standstill(ranks, _is_late(pulse, ranks.length_ns), width) for ranks in shown]
    return lines


def _is_late(pulse: Pulse, time_ns: int) -> bool:
    return 0 < _LATE_AFTER_STEPS * pulse.step_ns < time_ns and time_ns > 10**9


def _progress(pulse: Pulse, is_live: bool) -> Text:
    if pulse.step < 0 or not (pulse.step or is_live):
        return Text()
    parts: list[Text | str] = [
        Text(f"{'Step' if is_live else 'Ended at step'} {pulse.step}", "bold")
    ]
    if pulse.step_ns > 0:
        per_second = 1e9 / pulse.step_ns
        rate = f"{per_second * 60:.3g} steps/min" if per_second < 1 else f"{per_second:.3g} steps/s"
        parts.append(f"{rate} ({duration(pulse.step_ns)})")
    is_late = _is_late(pulse, pulse.since_step_ns)
    if pulse.since_step_ns >= 0 and (is_live or is_late):
        when = f"{duration(pulse.since_step_ns)} {'ago' if is_live else 'earlier'}"
        parts.append(Text(f"last step ended {when}", BAD if is_late and is_live else ""))
    return joined(*parts)


def _load(pulse: Pulse, is_live: bool) -> Text:
    parts = []
    if (slowest := pulse.slowest) and slowest.rank is not None:
        parts.append(f"slowest rank {slowest.rank} (+{duration(slowest.excess_ns)})")
    elif slowest:
        parts.append("no slow rank")
    if pulse.fullest:
        memory = pulse.fullest[1]
        now = f"{byte_size(memory.allocated_bytes)}, " if is_live else ""
        where = "tensors" if memory.on_host else "GPU memory"
        parts.append(f"{where} {now}peak {byte_size(memory.peak_allocated_bytes)}")
    if pulse.loss is not None:
        parts.append(f"loss {number(pulse.loss)}")
    return joined(*map(capitalized, parts[:1]), *parts[1:])


def _plot(curve: StepCurve, width: int, height: int) -> list[Text]:
    steps = curve.series.places
    edges = plots.column_edges(steps[0], steps[-1] + 1, max(width - plots.AXIS_WIDTH, 1))
    bars = plots.chart(curve.series.columns(edges), curve.scale, height)
    return [*bars, plots.step_axis(edges[:-1])]


def _standstill(still: StillRanks, is_late: bool, width: int) -> Text:
    who, length = capitalized(name_ranks(still.ranks)), duration(still.length_ns)
    has = "have" if still.ranks[1:] else "has"
    if still.call:
        line = plain(f"○ {who} {has} waited {length} in {still.call}", "yellow")
    elif still.is_silent:
        line = Text(f"■ {who} {has} had no heartbeat for {length}", BAD)
    else:
        line = Text(f"■ {who} {has} stood still for {length}", BAD if is_late else "bold")
    if still.frame:
        line = Text.assemble(line, (" at ", MUTED))
        line.append_text(cut_line(frame_label(still.frame), width - line.cell_len))
    return fit(line, width)
