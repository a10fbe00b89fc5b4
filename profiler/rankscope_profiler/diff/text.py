"""A comparison as text: the verdict, then only what changed."""

from typing import TextIO

from rankscope.core.text import byte_size, capitalized, counted, duration
from rankscope_profiler.diff.comparison import Change, Comparison, Growth
from rankscope_profiler.summary.text.page import Page

_STYLES = {"slower": "bold red", "faster": "bold green"}
_WORTH_SHOWING = 0.002


def print_comparison(
    comparison: Comparison, stream: TextIO, top: int, threshold: float | None
) -> None:
    page = Page()
    if time := comparison.time:
        page.heading(_headline(time), style=_STYLES.get(time.verdict, "bold"))
    for note in comparison.notes:
        page.say(note, "dim")
    for name in ("phases", "operators", "modules", "kernels", "collectives"):
        changes = getattr(comparison, name)
        if changes and time:
            _section(page, name, changes, _WORTH_SHOWING * time.before_ns, top)
    if memory := comparison.peak_memory:
        page.heading(_memory(memory))
    if threshold is not None:
        if grew := " and ".join(comparison.regressions(threshold)).replace("_", " "):
            page.heading(f"FAILED: {grew} grew by more than {threshold:g}%", style="bold red")
        else:
            page.heading(
                f"Passed: nothing clearly grew by more than {threshold:g}%", style="bold green"
            )
        if time and not grew and (time.noise_ns or 0) * 100 > threshold * time.before_ns:
            page.say(
                "The noise is above the threshold. Record more steps, or on a quieter machine."
            )
    page.print(stream)


def _headline(time: Change) -> str:
    subject = "A step" if time.name == "step" else "The whole input"
    figures = f"{duration(time.before_ns)} -> {duration(time.after_ns)}"
    percent = _percent(time.before_ns, time.after_ns)
    if time.noise_ns is None:
        return f"{subject}: {figures} ({percent}), with too few steps to tell change from noise"
    noise = f"noise is {duration(time.noise_ns)}"
    if time.verdict == "same":
        return f"No clear change in the step: {figures} ({percent}; {noise})"
    return f"{subject} got {time.verdict}: {figures} ({percent}; {noise})"


def _memory(memory: Growth) -> str:
    before, after = memory.before_bytes, memory.after_bytes
    if before == after:
        return f"Peak memory is the same: {byte_size(after)}"
    return f"Peak memory: {byte_size(before)} -> {byte_size(after)} ({_percent(before, after)})"


def _section(page: Page, name: str, changes: list[Change], least: float, top: int) -> None:
    shown = [
        one
        for one in changes
        if one.verdict in _STYLES
        or (one.verdict == "untested" and abs(one.difference) > least)
        or (name == "collectives" and round(one.calls_before) != round(one.calls_after))
    ]
    quiet = len(changes) - len(shown)
    remark = f"no clear change in {counted(quiet, 'other')}" if quiet else ""
    page.heading(capitalized(name), remark if shown else "no clear change")
    header = (
        "change",
        "",
        "before",
        "after",
        "noise",
        "calls",
        "self time" * (name in ("operators", "modules")),
    )
    page.table(header, map(_row, shown[:top]))
    if len(shown) > top:
        page.say(f"and {counted(len(shown) - top, 'smaller change')}", "dim")


def _row(one: Change) -> tuple[str, ...]:
    calls = f"{one.calls_before:,.10g} -> {one.calls_after:,.10g}"
    return (
        f"{'+' * (one.difference > 0)}{duration(one.difference)}",
        _percent(one.before_ns, one.after_ns),
        duration(one.before_ns),
        duration(one.after_ns),
        "" if one.noise_ns is None else duration(one.noise_ns),
        "" if one.calls_before == one.calls_after else calls,
        one.name,
    )


def _percent(before: int, after: int) -> str:
    if not before or not after:
        return "new" if after else "gone" if before else ""
    return f"{after / before - 1:+.{0 if abs(after / before - 1) >= 0.1 else 1}%}"
