"""The tables of one rank that are trees: its spans, and its time in Python."""

import itertools

from rankscope.core.text import counted
from rankscope_profiler.summary.python_time import PythonCall
from rankscope_profiler.summary.spans import SpanCost
from rankscope_profiler.summary.text.page import Page, share_cell, time_cell
from rankscope_profiler.summary.trees import heaviest

_FEWEST_SAMPLES = 3
_PASSED_ON = 0.7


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
    calls = [call for call in calls if call.samples >= max(_FEWEST_SAMPLES, samples / 50)]
    if not calls:
        return
    page.heading(f"Python{whose} outside operators", f"from {counted(samples, 'stack sample')}")
    depths = [*(call.depth for call in calls), 0]
    leaves = {
        id(call)
        for call, following in zip(calls, depths[1:], strict=True)
        if following <= call.depth
    }
    shown = heaviest(calls, top, lambda call: call.total_ns if id(call) in leaves else call.self_ns)
    rows, is_shown_at = [], list[bool]()
    for call, following in itertools.zip_longest(shown, shown[1:]):
        # A library's chain of wrappers says nothing, so only its last frame stays.
        called = following.samples if following and following.depth > call.depth else 0
        is_shown_at[call.depth :] = [call.is_user_code or called < _PASSED_ON * call.samples]
        if is_shown_at[-1]:
            name = " " * sum(is_shown_at[:-1]) + call.name
            total = call.total_ns if call.step_ns is None else call.step_ns
            rows.append((time_cell(total), share_cell(call.step_ns, step_ns), name))
    page.table(("total" if calls[0].step_ns is None else "per step", "", "callers first"), rows)
