"""Tells unbalanced pipeline stages, unbalanced lengths and a bad worker apart.

Each is judged by a replay in which it is put right. Stages and lengths are balanced, so that what
one rank loses the others take on. A bad worker only becomes as fast as its peers.
"""

from typing import NamedTuple

import numpy as np

from rankscope.core.model.run import Rank, Run
from rankscope.core.model.tables import UNKNOWN, Rows
from rankscope.core.text import duration
from rankscope.core.timing.roles import over_peers, roles, stages
from rankscope.core.timing.rough_work import MARGIN, RoughWork
from rankscope_profiler.summary.hints.loss import Loss
from rankscope_profiler.summary.what_if.batch_sizes import UnequalBatches, unequal_batches
from rankscope_profiler.summary.what_if.judged_steps import FEWEST_STEPS, JudgedSteps, least_worth

_NEARLY_ALWAYS = 10
"""A rank is steadily slower if it is so in all but this percentage of the steps."""
_RANKS_EXAMINED = 4


class Imbalance(NamedTuple):
    rows: list[int]
    """Of the `StepTimes`."""
    loss: Loss


def imbalances(steps: JudgedSteps, *, workers: bool) -> list[Imbalance]:
    replicas = [role for role in roles(steps.run, steps.times.ranks) if len(role) > 1]
    among_replicas = _lengths(steps, replicas)
    if workers and not among_replicas:
        among_replicas = _workers(steps, replicas)
    possible = _stages(steps) + among_replicas
    return [imbalance for imbalance in possible if steps.is_worth(imbalance.loss.saving.ns)]


def may_be_unbalanced(run: Run, rough: RoughWork) -> bool:
    """In its stages or its lengths."""
    if len(rough.steps) < FEWEST_STEPS:
        return False
    least = least_worth(rough.lengths[0]) / MARGIN
    replicas = [role for role in rough.roles if len(role) > 1]
    members = _members_of_stages(rough.ranks)
    for work in rough.estimates:
        stage_work = [_work_of_stage(work, rows) for rows in members.values()]
        if members and max(stage_work) - np.mean(stage_work) >= least:
            return True
        if _unequal_batches(run, rough.ranks, rough.steps, work, replicas, least):
            return True
    return False


def _members_of_stages(ranks: list[Rank]) -> dict[int, list[int]]:
    """The rows of each stage, if these ranks form a pipeline."""
    places = stages(ranks)
    members: dict[int, list[int]] = {}
    for row, rank in enumerate(ranks):
        members.setdefault(places[rank.number], []).append(row)
    return {} if len(members) < 2 or min(members) < 0 else members


def _work_of_stage(work: Rows, rows: list[int]) -> float:
    """That of the quicker half of its replicas, so that one bad worker does not speak for it."""
    return float(np.percentile(np.median(work[rows], axis=1), 50, method="lower"))


def _stages(steps: JudgedSteps) -> list[Imbalance]:
    members = _members_of_stages(steps.times.ranks)
    if not members:
        return []
    work = {place: _work_of_stage(steps.work, rows) for place, rows in sorted(members.items())}
    mean, heaviest = float(np.mean(list(work.values()))), max(work, key=work.__getitem__)
    if not steps.is_worth(work[heaviest] - mean):
        return []
    removed = {row: work[place] - mean for place, rows in members.items() for row in rows}
    evidence = (
        f"Stage {heaviest} works {duration(work[heaviest])} per step, and the {len(work)} stages "
        f"{duration(mean)} on average."
    )
    advice = "Move layers from that stage to the others. The embedding and the loss count too."
    title = "A pipeline stage has too much work"
    loss = Loss("stages", title, steps.saving(removed, {}), (evidence,), advice, UNKNOWN)
    return [Imbalance(members[heaviest], loss)]


def _unequal_batches(
    run: Run, ranks: list[Rank], numbers: Rows, work: Rows, replicas: list[list[int]], least: float
) -> UnequalBatches | None:
    """Among the replicas whose work differs most, if by at least so much."""
    spreads = [float(np.mean(work[role].max(0) - work[role].mean(0))) for role in replicas]
    if max(spreads, default=0) < least:
        return None
    role = replicas[int(np.argmax(spreads))]
    by_work = [role[at] for at in np.argsort(work[role].mean(1)).tolist()]
    examined = list(dict.fromkeys([by_work[-1], *by_work]))[:_RANKS_EXAMINED]
    return unequal_batches(run, [ranks[row] for row in examined], numbers, work[examined])


def _lengths(steps: JudgedSteps, replicas: list[list[int]]) -> list[Imbalance]:
    times = steps.times
    numbers, least = times.steps[steps.columns], least_worth(times.lengths[0, steps.columns])
    batches = _unequal_batches(steps.run, times.ranks, numbers, steps.work, replicas, least)
    if batches is None:
        return []
    removed: dict[int, Rows] = {}
    peers: dict[int, list[int]] = {}
    for rows in replicas:
        work = times.work[rows][:, steps.columns]
        removed.update(zip(rows, work - work.mean(0), strict=True))
        peers.update(dict.fromkeys(rows, rows))
    advice = "Give the ranks equal work in each step: group samples by length, or pack them."
    title = "Batches have unbalanced lengths"
    saving = steps.saving(removed, peers)
    loss = Loss("lengths", title, saving, (batches.example,), advice, UNKNOWN, batches.stack)
    return [Imbalance(list(removed), loss)]


def _workers(steps: JudgedSteps, replicas: list[list[int]]) -> list[Imbalance]:
    removed: dict[int, Rows] = {}
    peers: dict[int, list[int]] = {}
    for role in replicas:
        excess = over_peers(steps.work[role])
        is_steady = np.percentile(excess, _NEARLY_ALWAYS, axis=1) > 0
        for at in np.flatnonzero(is_steady).tolist():
            if steps.is_worth(float(np.median(excess[at]))):
                removed[role[at]] = excess[at]
                peers[role[at]] = [
                    row for row, slow in zip(role, is_steady, strict=True) if not slow
                ]
    if not removed:
        return []
    slowest = max(removed, key=lambda row: removed[row].sum())
    saving = steps.saving(removed, peers)
    evidence = (
        f"In nearly every step rank {steps.times.ranks[slowest].number} works longer than its "
        f"peers, by {duration(np.median(removed[slowest]))}."
    )
    advice = "`rankscope analyze` names the cause."
    loss = Loss("worker", "The same work takes longer", saving, (evidence,), advice, UNKNOWN)
    return [Imbalance(list(removed), loss)]
