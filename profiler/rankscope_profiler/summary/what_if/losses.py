"""Turns what each rank loses into what the job would gain."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from rankscope.core.model.run import Run
from rankscope.core.model.tables import Rows
from rankscope.core.timing.roles import over_peers
from rankscope_profiler.summary.hints.loss import Loss
from rankscope_profiler.summary.what_if.imbalances import imbalances
from rankscope_profiler.summary.what_if.judged_steps import JudgedSteps, judged_steps

_LEAST_SHARE = 0.02


def for_the_whole_job(
    run: Run, losses: Mapping[int, list[Loss]], wanted: Rows | None = None, *, workers: bool = True
) -> Mapping[int, list[Loss]]:
    """Each rank's losses with the job's gain as their saving, and the imbalances between ranks.

    `wanted` holds the numbers of the steps to judge. A verdict leaves bad `workers` to its
    straggler findings.
    """
    steps = judged_steps(run, wanted)
    if steps is None:
        return losses
    rows = {rank.number: row for row, rank in enumerate(steps.times.ranks)}
    by_cause: dict[object, dict[int, Loss]] = {}
    for number, rank_losses in losses.items():
        for loss in rank_losses:
            by_cause.setdefault((loss.name, loss.place), {})[number] = loss
    result: dict[int, list[Loss]] = {number: [] for number in (*losses, *rows)}
    explained: set[int] = set()
    for hit in by_cause.values():
        # What all ranks lose, the job loses too.
        if hit.keys() < rows.keys() and all(loss.saving.per_step for loss in hit.values()):
            explained.update(hit)
            hit = _replayed(steps, hit, rows)
        for number, loss in hit.items():
            result[number].append(loss)
    for imbalance in imbalances(steps, workers=workers):
        numbers = [steps.times.ranks[row].number for row in imbalance.rows]
        if imbalance.loss.name != "worker" or not explained.issuperset(numbers):
            start = int(steps.times.start[imbalance.rows[0], steps.columns[0]])
            for number in numbers:
                result[number].append(replace(imbalance.loss, time=start))
    return result


def _replayed(steps: JudgedSteps, hit: dict[int, Loss], rows: dict[int, int]) -> dict[int, Loss]:
    """A rank that the others do not wait for gains the job nothing, so that is left out."""
    excess = np.maximum(over_peers(steps.work), 0)
    removed = {}
    for number, loss in hit.items():
        # The loss lies first of all in the steps in which the rank is behind.
        behind = excess[rows[number]]
        behind = behind * min(loss.saving.ns / max(behind.mean(), 1), 1)
        removed[rows[number]] = behind + (loss.saving.ns - behind.mean())
    peers = [row for number, row in rows.items() if number not in hit]
    saving = steps.saving(removed, dict.fromkeys(removed, peers))
    if saving.share < _LEAST_SHARE:
        return {}
    return {number: replace(loss, saving=saving) for number, loss in hit.items()}
