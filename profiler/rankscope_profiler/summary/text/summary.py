"""The summary as text: what to do first, then the steps, the ranks, the GPU and the tables."""

from typing import TextIO

from rankscope.core.text import byte_size, capitalized, counted, duration, name_ranks
from rankscope_profiler.summary.critical_path import CriticalPath
from rankscope_profiler.summary.overview import RankSummary, Summary
from rankscope_profiler.summary.steps import PARTS, Steps
from rankscope_profiler.summary.text import cost_tables
from rankscope_profiler.summary.text.page import Page, share_cell, time_cell

_MOST_RANKS = 16
_MOST_OUTLIERS = 4
_MOST_GAPS = 5


def print_summary(summary: Summary, stream: TextIO, rank: int | None, top: int) -> None:
    """Details are for one rank: that asked for, the one that the others wait for, or the first."""
    page = Page()
    _answers(page, summary)
    if len(summary.ranks) > 1:
        _ranks(page, summary)
    if shown := _chosen(summary, rank):
        whose = f" of rank {shown.rank}" if len(summary.ranks) > 1 else ""
        if shown.steps:
            _steps(page, shown.steps, whose)
        if summary.critical_path:
            _critical_path(page, summary.critical_path, len(summary.ranks) > 1, top)
        cost_tables.draw(page, shown, whose, top)
    if not any(one.steps or one.gpu or one.memory or one.operators for one in summary.ranks):
        page.heading("This input holds no steps, operators, kernels or memory.")
        page.say("Try `rankscope analyze` on it, or record a profile with `rankscope run`.")
    if summary.gaps:
        page.heading("Gaps")
        for gap in summary.gaps[:_MOST_GAPS]:
            page.say(capitalized(gap))
        if len(summary.gaps) > _MOST_GAPS:
            page.say(f"`rankscope analyze` lists {len(summary.gaps) - _MOST_GAPS} more.")
    page.print(stream)


def _chosen(summary: Summary, rank: int | None) -> RankSummary | None:
    if rank is None and summary.waited_for:
        rank = summary.waited_for.rank
    with_data = (one for one in summary.ranks if one.steps or one.gpu or one.memory)
    asked = (one for one in summary.ranks if one.rank == rank)
    return next(asked, None) or next(with_data, None) or next(iter(summary.ranks), None)


def _answers(page: Page, summary: Summary) -> None:
    if late := summary.waited_for:
        page.heading(f"The other ranks wait for rank {late.rank}", style="bold yellow")
        steps = next(one.steps for one in summary.ranks if one.rank == late.rank)
        cost = (
            f"{duration(late.caused_ns / steps.count)} per step"
            if steps
            else duration(late.caused_ns)
        )
        among = f"{late.last_in:,} of {counted(late.collectives, 'collective')}"
        page.say(f"It was clearly the last in {among}, which held the others up for {cost}.")
        if late.clock_error_ns:
            page.say(
                f"Their clocks differ, so each wait may be off by {duration(late.clock_error_ns)}."
            )
    for hint in summary.hints:
        page.heading(hint.summary, style="bold cyan")
        for line in (*hint.evidence, hint.advice):
            page.say(line)


def _ranks(page: Page, summary: Summary) -> None:
    ranks = [one for one in summary.ranks if one.steps or one.gpu or one.memory or one.waiting]
    if not ranks:
        return
    remark = "--rank N picks the one whose details follow"
    if len(ranks) > _MOST_RANKS:
        ranks.sort(key=lambda one: (-one.waiting.caused_ns if one.waiting else 0, one.rank))
        remark = f"{name_ranks(one.rank for one in ranks[_MOST_RANKS:])} left out; {remark}"
    page.heading("Ranks", remark)
    header = (
        "rank",
        "median step",
        "p95",
        "waited in all",
        "made others wait",
        "GPU busy",
        "peak memory",
        "",
    )
    page.table(header, map(_rank_row, ranks[:_MOST_RANKS]))


def _rank_row(one: RankSummary) -> tuple[str, ...]:
    steps, waiting, gpu = one.steps, one.waiting, one.gpu
    return (
        str(one.rank),
        time_cell(steps.median_ns if steps else None),
        time_cell(steps.p95_ns if steps and steps.count > 1 else None),
        time_cell(waiting.waited_ns if waiting else None),
        time_cell(waiting.caused_ns if waiting else None),
        share_cell(gpu.busy_ns, gpu.span_ns - gpu.unrecorded_ns) if gpu else "",
        byte_size(one.memory.peak_allocated_bytes) if one.memory else "",
        "",
    )


def _steps(page: Page, steps: Steps, whose: str) -> None:
    startup = f", after a start-up step of {duration(steps.startup_ns)}" if steps.startup_ns else ""
    which = f"step {steps.first}" if steps.count == 1 else f"steps {steps.first}-{steps.last}"
    page.heading(f"Steps{whose}", f"{which}{startup}")
    if steps.count > 1:
        figures = {"Median": steps.median_ns, "mean": steps.mean_ns, "p95": steps.p95_ns}
        listed = ", ".join(f"{name} {duration(time)}" for name, time in figures.items())
        page.say(f"{listed}.{_trend(steps.trend)}")
    if steps.outliers:
        worst = ", ".join(
            f"step {one.step} ({duration(one.time_ns)}{f', {one.cause}' if one.cause else ''})"
            for one in steps.outliers[:_MOST_OUTLIERS]
        )
        more = ", ..." if steps.outlier_count > _MOST_OUTLIERS else "."
        page.say(f"{counted(steps.outlier_count, 'outlier')}: {worst}{more}")
    is_sampled = 0 < steps.sampled < steps.count
    rows, whole = [], sum(filter(None, vars(steps.breakdown).values()))
    for name in PARTS:
        host = getattr(steps.breakdown, f"{name}_ns")
        gpu = getattr(steps.gpu_breakdown, f"{name}_ns", None)
        label = {"waiting": "waiting for other ranks"}.get(name, name)
        if name in ("forward", "backward") and is_sampled:
            label += f" (from {counted(steps.sampled, 'sampled step')})"
        if name == "other":
            label = _other(steps)
        if host or gpu:
            rows.append((time_cell(host), share_cell(host, whole), time_cell(gpu), label))
    page.table(("host", "", "GPU (sampled)" if is_sampled else "GPU", "mean of a step"), rows)


def _other(steps: Steps) -> str:
    pauses = {"collecting garbage": steps.gc_ns, "compiling": steps.compile_ns}
    large = [
        f"{duration(time)} {what}" for what, time in pauses.items() if time * 100 > steps.mean_ns
    ]
    label = "other"
    if steps.breakdown.forward_ns is None:
        label = "forward, backward and other (no operators were recorded)"
    return f"{label}, with {' and '.join(large)}" if large else label


def _trend(trend: float | None) -> str:
    if not trend:
        return "" if trend is None else " No trend."
    return (
        f" The last third is {abs(trend):.0%} {'slower' if trend > 0 else 'faster'} than the first."
    )


def _critical_path(page: Page, path: CriticalPath, has_peers: bool, top: int) -> None:
    if len(path.segments) == 1 and path.segments[0].place == "host" and not has_peers:
        page.heading("Critical path", "all on the host")
        return
    what = "the whole input" if path.step is None else f"step {path.step}"
    remark = f"{duration(path.time_ns)}{f', ending on rank {path.rank}' if has_peers else ''}"
    remark += (
        f"; clocks may misplace {duration(path.clock_error_ns)}" if path.clock_error_ns else ""
    )
    page.heading(f"Critical path of {what}", remark)
    rows = [
        (
            duration(part.time_ns),
            share_cell(part.time_ns, path.time_ns),
            str(part.rank) if has_peers else "",
            part.place,
            part.activity + (f", most in {part.largest}" if part.largest else ""),
        )
        for part in path.parts[:top]
        if part.time_ns * 200 >= path.time_ns
    ]
    page.table(("time", "", "rank", "on", "doing"), rows)
