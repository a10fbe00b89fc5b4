"""All the figures of a run together. The names of the fields are the keys of the JSON."""

from collections.abc import Callable
from dataclasses import dataclass, is_dataclass, replace
from typing import Any

from rankscope.core.model.process import Fate
from rankscope.core.model.run import Rank, Run
from rankscope.core.text import name_ranks
from rankscope_profiler.summary.activity import Activity
from rankscope_profiler.summary.collectives import CollectiveCost, collective_costs
from rankscope_profiler.summary.costs import host_tallies, kernel_tally, sample_tally
from rankscope_profiler.summary.critical_path import CriticalPath, critical_path
from rankscope_profiler.summary.gpu import Gpu, gpu_figures
from rankscope_profiler.summary.hints import Hint, losses_of, merged
from rankscope_profiler.summary.memory import Holders, Memory, memory_figures
from rankscope_profiler.summary.steps import Steps, step_figures
from rankscope_profiler.summary.tally import Cost
from rankscope_profiler.summary.waiting import WaitedFor, Waiting, waited_for, waiting_figures

SCHEMA = 1
_UNTIMELY = (Fate.EXCEPTION, Fate.SIGNAL, Fate.VANISHED)

FindHolders = Callable[[Run, Rank], Holders | None]


@dataclass(frozen=True)
class RankSummary:
    """A section is None if the input has no data for it."""

    rank: int
    steps: Steps | None
    gpu: Gpu | None
    memory: Memory | None
    waiting: Waiting | None
    collectives: list[CollectiveCost] | None
    operators: list[Cost] | None
    modules: list[Cost] | None
    lines: list[Cost] | None
    stack_samples: list[Cost] | None
    kernels: list[Cost] | None


@dataclass(frozen=True)
class Summary:
    ranks: list[RankSummary]
    waited_for: WaitedFor | None
    critical_path: CriticalPath | None
    hints: list[Hint]
    gaps: list[str]


def summarize_rank(run: Run, rank: Rank) -> RankSummary:
    return _summarize_rank(Activity(run, rank))


def _summarize_rank(activity: Activity, holders: FindHolders | None = None) -> RankSummary:
    run, rank = activity.run, activity.rank
    host, memory = host_tallies(activity), memory_figures(rank)
    return RankSummary(
        rank=rank.number,
        steps=step_figures(activity),
        gpu=gpu_figures(activity),
        memory=replace(memory, holders=holders(run, rank)) if memory and holders else memory,
        waiting=waiting_figures(activity),
        collectives=collective_costs(run, rank) or None,
        operators=host.operators.costs() or None,
        modules=host.modules.costs() or None,
        lines=host.lines.costs() or None,
        stack_samples=sample_tally(activity).costs() or None,
        kernels=kernel_tally(activity).costs() or None,
    )


def summarize(run: Run, path_of: int | None = None, holders: FindHolders | None = None) -> Summary:
    """The critical path ends on the rank `path_of`, or on the first that has one."""
    ranks, losses, path = [], {}, None
    for rank in run:
        activity = Activity(run, rank)
        ranks.append(_summarize_rank(activity, holders))
        losses[rank.number] = losses_of(activity)
        if path is None and path_of in (None, rank.number):
            path = critical_path(activity)
    return Summary(
        ranks=ranks,
        waited_for=waited_for({one.rank: one.waiting for one in ranks if one.waiting}),
        critical_path=path,
        hints=merged(losses),
        gaps=_gaps(run),
    )


def _gaps(run: Run) -> list[str]:
    gaps = list(dict.fromkeys(gap.text for gap in run.gaps))
    if run.missing_ranks:
        gaps.insert(0, f"no record of {name_ranks(run.missing_ranks)}")
    if ended := [rank.number for rank in run if rank.ending.fate in _UNTIMELY]:
        gaps.insert(0, f"{name_ranks(ended)} did not finish; `rankscope analyze` says why")
    return gaps


def summary_json(run: Run, holders: FindHolders | None = None) -> dict[str, Any]:
    return as_json(summarize(run, holders=holders))


def as_json(report: object) -> dict[str, Any]:
    return {"schema": SCHEMA, **_as_plain(report)}


def _as_plain(value: Any) -> Any:
    """`dataclasses.asdict`, without private fields and its slow copying of every number."""
    if is_dataclass(value):
        return {key: _as_plain(item) for key, item in vars(value).items() if key[0] != "_"}
    return [_as_plain(item) for item in value] if isinstance(value, list | tuple) else value
