"""All the figures of a run together. The names of the fields are the keys of the JSON."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, is_dataclass, replace
from typing import Any

import numpy as np

from rankscope.core.errors import UsageError
from rankscope.core.model.finding import Finding
from rankscope.core.model.frames import line_of
from rankscope.core.model.process import Fate
from rankscope.core.model.run import Rank, Run
from rankscope.core.text import name_ranks, rank_ranges
from rankscope_profiler.summary.activity import Activity
from rankscope_profiler.summary.collectives import CollectiveCost, collective_costs
from rankscope_profiler.summary.costs import host_tallies, kernel_tally, sample_tally
from rankscope_profiler.summary.critical_path import CriticalPath, critical_path
from rankscope_profiler.summary.gpu import Gpu, gpu_figures
from rankscope_profiler.summary.hints import Hint, losses_of, merged
from rankscope_profiler.summary.loader_workers import WorkerLine, worker_lines
from rankscope_profiler.summary.memory import Holders, Memory, memory_with_peaks
from rankscope_profiler.summary.python_time import PythonCall, python_tree
from rankscope_profiler.summary.spans import SpanCost, span_costs
from rankscope_profiler.summary.step_view import StepView, StepViews
from rankscope_profiler.summary.steps import Steps, step_figures
from rankscope_profiler.summary.tally import Cost
from rankscope_profiler.summary.value_trends import ValueTrend, value_trends
from rankscope_profiler.summary.waiting import WaitedFor, Waiting, waited_for, waiting_figures
from rankscope_profiler.summary.what_if.losses import for_the_whole_job

SCHEMA = 1
_UNTIMELY = (Fate.EXCEPTION, Fate.SIGNAL, Fate.VANISHED)
_MOST_SHAPES = 200

FindHolders = Callable[[Run, Rank], Holders | None]


@dataclass(frozen=True)
class RankSummary:
    """A section is None if the input has no data for it."""

    rank: int
    steps: Steps | None
    step: StepView | None
    """If one step was asked for."""
    values: list[ValueTrend] | None
    gpu: Gpu | None
    memory: Memory | None
    waiting: Waiting | None
    collectives: list[CollectiveCost] | None
    spans: list[SpanCost] | None
    operators: list[Cost] | None
    shapes: list[Cost] | None
    modules: list[Cost] | None
    lines: list[Cost] | None
    stack_samples: list[Cost] | None
    python: list[PythonCall] | None
    workers: list[WorkerLine] | None
    kernels: list[Cost] | None


@dataclass(frozen=True)
class Problem:
    """The headline of an error or a warning of `analyze`."""

    kind: str
    severity: str
    step: int | None
    summary: str
    line: str | None


@dataclass(frozen=True)
class Summary:
    findings: list[Problem]
    ranks: list[RankSummary]
    waited_for: WaitedFor | None
    critical_path: CriticalPath | None
    hints: list[Hint]
    gaps: list[str]

    def shown_rank(self, asked_for: int | None = None) -> RankSummary | None:
        """That asked for, the one that the others wait for, or the first with data."""
        number = asked_for
        views = [rank.step for rank in self.ranks if rank.step and rank.step.late]
        if number is None and views and views[0].late:
            number = views[0].late.rank
        if number is None and self.waited_for:
            number = self.waited_for.rank
        chosen = [rank for rank in self.ranks if rank.rank == number]
        with_data = [rank for rank in self.ranks if rank.steps or rank.gpu or rank.memory]
        return next(iter(chosen or with_data or self.ranks), None)


def summarize_rank(run: Run, rank: Rank, steps: Sequence[int] | None = None) -> RankSummary:
    return _summarize_rank(Activity(run, rank, steps), steps)


def _summarize_rank(
    activity: Activity, steps: Sequence[int] | None, holders: FindHolders | None = None
) -> RankSummary:
    run, rank = activity.run, activity.rank
    host, memory = (
        host_tallies(activity),
        memory_with_peaks(run, rank, None if steps is None else np.array(steps)),
    )
    return RankSummary(
        rank=rank.number,
        steps=step_figures(activity),
        step=StepViews(activity).of(steps[0]) if steps and len(steps) == 1 else None,
        values=value_trends(rank, steps) or None,
        gpu=gpu_figures(activity),
        memory=replace(memory, holders=holders(run, rank)) if memory and holders else memory,
        waiting=waiting_figures(activity),
        collectives=collective_costs(activity) or None,
        spans=span_costs(activity) or None,
        operators=host.operators.costs() or None,
        shapes=host.shapes.costs()[:_MOST_SHAPES] or None,
        modules=host.modules.costs() or None,
        lines=host.lines.costs() or None,
        stack_samples=sample_tally(activity).costs() or None,
        python=python_tree(activity) or None,
        workers=worker_lines(activity) or None,
        kernels=kernel_tally(activity).costs() or None,
    )


def summarize(
    run: Run,
    path_of: int | None = None,
    holders: FindHolders | None = None,
    *,
    steps: Sequence[int] | None = None,
    findings: Sequence[Finding] = (),
) -> Summary:
    """The critical path ends on the rank `path_of`, or on the first that has one."""
    if steps is not None:
        _check_steps(run, steps)
    ranks, losses, path = [], {}, None
    for rank in run:
        activity = Activity(run, rank, steps)
        ranks.append(_summarize_rank(activity, steps, holders))
        losses[rank.number] = losses_of(activity) if steps is None or len(activity.steps) else []
        if path is None and path_of in (None, rank.number):
            path = critical_path(activity)
    wanted = None if steps is None else np.array(steps)
    problems = [_problem(finding) for finding in findings if finding.severity != "info"]
    hints = merged(run, for_the_whole_job(run, losses, wanted))
    return Summary(
        findings=problems,
        ranks=ranks,
        waited_for=_waited_for(ranks, hints),
        critical_path=path,
        hints=hints,
        gaps=_gaps(run, any(problem.severity == "error" for problem in problems)),
    )


def _waited_for(ranks: list[RankSummary], hints: list[Hint]) -> WaitedFor | None:
    """In a burst of tiny collectives, one rank is last in each only because it leaves them last."""
    late = waited_for({rank.rank: rank.waiting for rank in ranks if rank.waiting})
    steps = max((rank.steps.count for rank in ranks if rank.steps), default=0)
    in_bursts = sum(hint.saving_ns * steps for hint in hints if hint.name == "small_collectives")
    return late if late and late.caused_ns > in_bursts else None


def _check_steps(run: Run, steps: Sequence[int]) -> None:
    known: set[int] = set()
    for rank in run:
        known.update(Activity(run, rank).steps.rows["step"].tolist())
        if not known.isdisjoint(steps):
            return
    if not known:
        raise UsageError("the input has no steps to choose from")
    raise UsageError(f"the input has none of those steps; it has finished {rank_ranges(known)}")


def _problem(finding: Finding) -> Problem:
    line = None
    if finding.locations:
        location = finding.locations[0]
        line = str(line_of(location.stack) or location.frame)
    return Problem(str(finding.kind), finding.severity, finding.step, finding.summary, line)


def _gaps(run: Run, has_error: bool) -> list[str]:
    gaps = list(dict.fromkeys(gap.text for gap in run.gaps))
    if run.missing_ranks:
        gaps.insert(0, f"no record of {name_ranks(run.missing_ranks)}")
    ended = [rank.number for rank in run if rank.ending.fate in _UNTIMELY]
    if ended and not has_error:
        gaps.insert(0, f"{name_ranks(ended)} did not finish; `rankscope analyze` says why")
    return gaps


def as_json(report: object) -> dict[str, Any]:
    return {"schema": SCHEMA, **_as_plain(report)}


def _as_plain(value: Any) -> Any:
    """`dataclasses.asdict`, without private fields and its slow copying of every number."""
    if is_dataclass(value):
        return {key: _as_plain(item) for key, item in vars(value).items() if key[0] != "_"}
    return [_as_plain(item) for item in value] if isinstance(value, list | tuple) else value
