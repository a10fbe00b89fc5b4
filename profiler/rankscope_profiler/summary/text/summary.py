"""The summary as text: the verdict first, then the ranks, the steps and the tables."""

from typing import TextIO

from rankscope.core.text import byte_size, capitalized, duration, name_ranks
from rankscope_profiler.summary.critical_path import CriticalPath
from rankscope_profiler.summary.overview import RankSummary, Summary
from rankscope_profiler.summary.text import cost_tables
from rankscope_profiler.summary.text.page import Page, share_cell, time_cell
from rankscope_profiler.summary.text.steps import draw_step, draw_steps
from rankscope_profiler.summary.text.value_plots import draw_values
from rankscope_profiler.summary.text.verdict import draw_verdict

_MOST_RANKS = 16
_MOST_GAPS = 5


def print_summary(summary: Summary, stream: TextIO, rank: int | None, top: int) -> None:
    """Details are for one rank: that asked for, the one that the others wait for, or the first."""
    page = Page()
    shown = summary.shown_rank(rank)
    has_peers = len(summary.ranks) > 1
    whose = f" of rank {shown.rank}" if shown and has_peers else ""
    if shown and shown.step:
        draw_step(page, shown.step, whose, top)
    draw_verdict(page, summary, shown)
    if has_peers:
        _ranks(page, summary)
    if shown:
        if shown.steps and not shown.step:
            draw_steps(page, shown.steps, whose)
            draw_values(page, summary, shown)
        if summary.critical_path:
            _critical_path(page, summary.critical_path, has_peers, top)
        cost_tables.draw(page, shown, whose, top)
    if summary.gaps:
        page.heading("Gaps")
        for gap in summary.gaps[:_MOST_GAPS]:
            page.say(capitalized(gap))
        if len(summary.gaps) > _MOST_GAPS:
            page.say(f"`rankscope analyze` lists {len(summary.gaps) - _MOST_GAPS} more.")
    page.print(stream)


def _ranks(page: Page, summary: Summary) -> None:
    ranks = [
        rank for rank in summary.ranks if rank.steps or rank.gpu or rank.memory or rank.waiting
    ]
    if not ranks:
        return
    remark = "--rank N picks the one whose details follow"
    if len(ranks) > _MOST_RANKS:
        ranks.sort(key=lambda rank: (-rank.waiting.caused_ns if rank.waiting else 0, rank.rank))
        remark = f"{name_ranks(rank.rank for rank in ranks[_MOST_RANKS:])} left out; {remark}"
    page.heading("Ranks", remark)
    header = ("rank", "median step", "p95", "total wait", "wait caused", "GPU busy", "peak memory")
    page.table((*header, ""), map(_rank_row, ranks[:_MOST_RANKS]))


def _rank_row(rank: RankSummary) -> tuple[str, ...]:
    steps, waiting, gpu = rank.steps, rank.waiting, rank.gpu
    return (
        str(rank.rank),
        time_cell(steps.median_ns if steps else None),
        time_cell(steps.p95_ns if steps and steps.count > 1 else None),
        time_cell(waiting.waited_ns if waiting else None),
        time_cell(waiting.caused_ns if waiting else None),
        share_cell(gpu.busy_ns, gpu.recorded_ns) if gpu else "",
        byte_size(rank.memory.peak_allocated_bytes) if rank.memory else "",
        "",
    )


def _critical_path(page: Page, path: CriticalPath, has_peers: bool, top: int) -> None:
    if len(path.segments) == 1 and path.segments[0].place == "host" and not has_peers:
        return
    what = "the whole input" if path.step is None else f"step {path.step}"
    remark = duration(path.time_ns)
    if has_peers:
        remark += f", ending on rank {path.rank}"
    if path.clock_error_ns:
        remark += f"; clock error ±{duration(path.clock_error_ns)}"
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
