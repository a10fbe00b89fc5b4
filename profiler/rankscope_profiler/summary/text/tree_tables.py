"""The tables of one rank that are trees: its spans, and its time in Python."""

from rankscope.core.text import counted
from rankscope_profiler.summary.python_time import PythonCall
from rankscope_profiler.summary.spans import SpanCost
from rankscope_profiler.summary.text.page import Page, share_cell, time_cell
from rankscope_profiler.summary.trees import heaviest

_FEWEST_SAMPLES = 3


def draw_spans(page: Page, spans: list[SpanCost], whose: str, top: int) -> None:
    shown = heaviest(spans, 2 * top, lambda span: span.total_ns + (span.gpu_ns or 0))
    hidden = len(spans) - len(shown)
    page.heading(f"Spans{whose}", f"--top shows {hidden:,} more" if hidden else "")
    rows = (
        (
            time_cell(span.step_ns),
            time_cell(span.gpu_step_ns if span.step_ns else None),
            time_cell(span.total_ns),
            time_cell(None if span.step_ns is not None else span.gpu_ns),
            f"{span.count:,}",
            "  " * span.depth + span.name,
        )
        for span in shown
    )
    page.table(("host/step", "GPU/step", "total", "GPU", "calls", ""), rows)


def draw_python(page: Page, calls: list[PythonCall], step_ns: int, whose: str, top: int) -> None:
    samples = sum(call.samples for call in calls if not call.depth)
    if samples < _FEWEST_SAMPLES:
        return
    page.heading(f"Python{whose} outside operators", f"from {counted(samples, 'stack sample')}")
    shown = heaviest(
        calls, min(top, sum(call.self_ns > 0 for call in calls)), lambda call: call.self_ns
    )
    rows, is_shown_at = [], list[bool]()
    for call, following in zip(shown, [*shown[1:], None], strict=True):
        # A library's chain of wrappers says nothing, so only its last frame stays.
        only_passes_on = (
            following and following.depth > call.depth and following.samples == call.samples
        )
        is_shown_at[call.depth :] = [call.is_user_code or not only_passes_on]
        if is_shown_at[-1]:
            name = " " * sum(is_shown_at[:-1]) + call.name
            share = share_cell(call.step_ns, step_ns)
            rows.append((time_cell(call.step_ns), share, time_cell(call.total_ns), name))
    page.table(("per step", "", "total", "each line is called by the one above it"), rows)
