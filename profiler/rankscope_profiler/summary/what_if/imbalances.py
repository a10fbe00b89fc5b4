"""Tells unbalanced pipeline stages, unbalanced lengths and a bad worker apart.

Each is judged by a replay in which it is put right. Stages and lengths are balanced, so that what
one rank loses the others take on. A bad worker only becomes as fast as its peers.
"""

from typing import NamedTuple

import numpy as np

from rankscope.core.model.tables import UNKNOWN, Rows
from rankscope.core.text import duration
from rankscope.core.timing.roles import over_peers, roles, stages
from rankscope_profiler.summary.hints.loss import Loss
from rankscope_profiler.summary.what_if.batch_sizes import unequal_batches
from rankscope_profiler.summary.what_if.judged_steps import JudgedSteps

_NEARLY_ALWAYS = 10
"""A rank is steadily slower if it is so in all but this percentage of the steps."""
_RANKS_EXAMINED = 4


class Imbalance(NamedTuple):
    rows: list[int]
    """Of the `StepTimes`."""
    loss: Loss


def imbalances(steps: JudgedSteps) -> list[Imbalance]:
    replicas = [role for role in roles(steps.run, steps.times.ranks) if len(role) > 1]
    possible = _stages(steps) + (_lengths(steps, replicas) or _workers(steps, replicas))
    return [imbalance for imbalance in possible if steps.is_worth(imbalance.loss.saving.ns)]


def _stages(steps: JudgedSteps) -> list[Imbalance]:
    places = stages(steps.times.ranks)
    members: dict[int, list[int]] = {}
    for row, rank in enumerate(steps.times.ranks):
        members.setdefault(places[rank.number], []).append(row)
    if len(members) < 2 or min(members) < 0:
        return []
    # The quicker half of a stage's replicas, so that one bad worker does not speak for it.
    work = {
        place: float(np.percentile(np.median(steps.work[rows], axis=1), 50, method="lower"))
        for place, rows in sorted(members.items())
    }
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


def _lengths(steps: JudgedSteps, replicas: list[list[int]]) -> list[Imbalance]:
    excess = [steps.work[role] - steps.work[role].mean(0) for role in replicas]
    spreads = [float(np.mean(each.max(0))) for each in excess]
    if not steps.is_worth(max(spreads, default=0)):
        return []
    role = replicas[int(np.argmax(spreads))]
    by_work = [role[at] for at in np.argsort(steps.work[role].mean(1)).tolist()]
    examined = list(dict.fromkeys([by_work[-1], *by_work]))[:_RANKS_EXAMINED]
    batches = unequal_batches(steps.run, steps.times, examined, steps.columns, steps.work[examined])
    if batches is None:
        return []
    removed: dict[int, Rows] = {}
    peers: dict[int, list[int]] = {}
    for rows in replicas:
        work = steps.times.work[rows][:, steps.columns]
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
    advice = "`rankscope analyze` names the cause. If it is the hardware, replace that host."
    loss = Loss("worker", "The same work takes longer", saving, (evidence,), advice, UNKNOWN)
    return [Imbalance(list(removed), loss)]
