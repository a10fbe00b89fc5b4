"""All the figures of a run together. The names of the fields are the keys of the JSON."""

from dataclasses import dataclass, is_dataclass
from typing import Any

from rankscope.core.run import Rank, Run
from rankscope.profiler.summary.activity import Activity
from rankscope.profiler.summary.collectives import CollectiveCost, collective_costs
from rankscope.profiler.summary.costs import host_tallies, kernel_tally, sample_tally
from rankscope.profiler.summary.gpu import Gpu, gpu_figures
from rankscope.profiler.summary.memory import Memory, memory_figures
from rankscope.profiler.summary.steps import Steps, step_figures
from rankscope.profiler.summary.tally import Cost
from rankscope.profiler.summary.waiting import WaitedFor, Waiting, waited_for, waiting_figures

SCHEMA = 1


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


def summarize_rank(run: Run, rank: Rank) -> RankSummary:
    activity = Activity(run, rank)
    host = host_tallies(activity)
    return RankSummary(
        rank=rank.number,
        steps=step_figures(activity),
        gpu=gpu_figures(activity),
        memory=memory_figures(rank),
        waiting=waiting_figures(activity),
        collectives=collective_costs(run, rank) or None,
        operators=host.operators.costs() or None,
        modules=host.modules.costs() or None,
        lines=host.lines.costs() or None,
        stack_samples=sample_tally(activity).costs() or None,
        kernels=kernel_tally(activity).costs() or None,
    )


def summarize(run: Run) -> Summary:
    ranks = [summarize_rank(run, rank) for rank in run]
    return Summary(ranks, waited_for({one.rank: one.waiting for one in ranks if one.waiting}))


def summary_json(run: Run) -> dict[str, Any]:
    """What `rankscope summary --json` prints."""
    return {"schema": SCHEMA, **as_plain(summarize(run))}


def as_plain(value: Any) -> Any:
    """`dataclasses.asdict`, less its slow copying of every number."""
    if is_dataclass(value):
        return {key: as_plain(item) for key, item in vars(value).items()}
    return [as_plain(item) for item in value] if isinstance(value, list | tuple) else value
