"""The tables of one rank's profile."""

from typing import Any, NamedTuple

from rankscope.core.model.run import Rank, Run
from rankscope.core.model.tables import Rows
from rankscope_profiler.summary.activity import Activity
from rankscope_profiler.summary.memory import memory_figures
from rankscope_profiler.summary.module_tree import module_tree
from rankscope_profiler.summary.overview import RankSummary, summarize_rank
from rankscope_profiler.summary.waiting import waited_for, waiting_figures
from rankscope_tui.widgets.tree import Node, forest

TREE, SPANS, PYTHON, WORKERS = "Tree", "Spans", "Python", "Workers"
COLLECTIVES, HINTS = "Collectives", "Hints"

_FIELDS = {
    SPANS: "spans",
    "Operators": "operators",
    "Shapes": "shapes",
    "Modules": "modules",
    "Kernels": "kernels",
    "Lines": "lines",
    PYTHON: "python",
    WORKERS: "workers",
    "Samples": "stack_samples",
    COLLECTIVES: "collectives",
}


class RankProfile(NamedTuple):
    summary: RankSummary
    tables: dict[str, list[Node]]
    """Those with rows."""
    sampled: Rows
    """The steps whose operators the tables rest on."""
    step: int | None
    """If the profile is of one step."""


def rank_profile(run: Run, rank: Rank, step: int | None) -> RankProfile:
    """Of the whole run, if the rank has no such step."""
    activity = Activity(run, rank, None if step is None else [step])
    if step is not None and step not in activity.steps.rows["step"]:
        return rank_profile(run, rank, None)
    summary = summarize_rank(run, rank, None if step is None else [step])
    rows = {title: getattr(summary, field) for title, field in _FIELDS.items()}
    tables = {
        title: forest(title, table, _collective_key if title == COLLECTIVES else _name)
        for title, table in {TREE: module_tree(activity), **rows}.items()
        if table
    }
    return RankProfile(summary, tables, activity.steps.rows["step"][activity.steps.sampled], step)


def rank_of_summary(run: Run) -> int:
    """As `Summary.shown_rank`, without the cost of every rank's tables."""
    waiting = {
        rank.number: figures for rank in run if (figures := waiting_figures(Activity(run, rank)))
    }
    if awaited := waited_for(waiting):
        return awaited.rank
    with_data = (
        rank.number
        for rank in run
        if len(Activity(run, rank).steps) or len(rank.device_events) or memory_figures(rank)
    )
    return next(with_data, min(run.ranks, default=0))


def _name(row: Any) -> str:
    return str(row.name)


def _collective_key(row: Any) -> tuple[str, str, int]:
    return row.group, row.op, (row.mean_bytes or 0).bit_length()
