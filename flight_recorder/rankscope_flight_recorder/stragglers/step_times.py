"""How each rank's steps divide into its own work and waiting for the others."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rankscope.core.model.collectives import RENDEZVOUS, CollectiveFlag, State
from rankscope.core.model.run import Rank, Run
from rankscope.core.model.tables import STEPS, UNKNOWN, Rows
from rankscope.core.timing.alignment import alignment
from rankscope.core.timing.matching import ABSENT, line_up

_STRETCHES_WITHOUT_STEPS = 64
_MOST_STEPS = 4096


@dataclass(frozen=True)
class StepTimes:
    """Nanoseconds, with a row for each rank and a column for each step that all of them have."""

    ranks: list[Rank]
    steps: NDArray[np.int64]
    """UNKNOWN in a job without steps, whose columns are equal stretches of collectives."""
    start: NDArray[np.int64]
    end: NDArray[np.int64]
    waiting: NDArray[np.int64]
    descheduled: NDArray[np.int64]
    """Ready to run, with no core free."""


def step_times(run: Run) -> StepTimes | None:
    ranks = [rank for rank in run if len(rank.collectives)]
    bounds = (_steps(ranks) or _stretches(run, ranks)) if len(ranks) > 1 else None
    if bounds is None:
        return None
    steps, start, end, descheduled = bounds
    estimates = _estimated_ends(run)
    waiting = np.array(
        [
            _covered(rank, estimates.get(rank.number), *edges)
            for rank, *edges in zip(ranks, start, end, strict=True)
        ]
    )
    return StepTimes(ranks, steps, start, end, waiting, descheduled)


def _steps(ranks: list[Rank]) -> tuple[Rows, Rows, Rows, Rows] | None:
    tables = []
    for rank in ranks:
        steps = rank.table(STEPS, keep=False)[-_MOST_STEPS:]
        # Only steps that the ring of collectives still covers, which leaves out start-up too.
        first = max(rank.collectives["issued"][0], rank.collectives["start"][0])
        tables.append(steps[(steps["start"] >= first) & (steps["end"] > steps["start"])])
    common = np.unique(tables[0]["step"])
    for steps in tables[1:]:
        common = common[np.isin(common, steps["step"])]
    if not len(common):
        return None
    chosen = []
    for steps in tables:
        order = np.argsort(steps["step"], kind="stable")
        chosen.append(steps[order[np.searchsorted(steps["step"][order], common, "right") - 1]])
    start, end, descheduled = (
        np.array([steps[name] for steps in chosen]) for name in ("start", "end", "descheduled")
    )
    return common.astype(np.int64), start, end, descheduled


def _stretches(run: Run, ranks: list[Rank]) -> tuple[Rows, Rows, Rows, Rows] | None:
    groups = [lined for lined in line_up(run).values() if len(lined.ranks) == len(ranks)]
    if not groups:
        return None
    lined = max(groups, key=lambda one: len(one.seqs))
    positions = np.flatnonzero((lined.rows != ABSENT).all(0))
    positions = positions[:: max(1, len(positions) // _STRETCHES_WITHOUT_STEPS)]
    ends = lined.column("end", positions)
    ends = ends[:, (ends > 0).all(0)]
    if ends.shape[1] < 2:
        return None
    return (
        np.full(ends.shape[1] - 1, UNKNOWN),
        ends[:, :-1],
        ends[:, 1:],
        np.zeros_like(ends[:, 1:]),
    )


def _estimated_ends(run: Run) -> dict[int, Rows]:
    """Where a backend reports no ends, a rank waited at least until the last one had issued."""
    estimates: dict[int, Rows] = {}
    for lined in line_up(run).values():
        first = lined.ranks[0].collectives[lined.rows[0][lined.rows[0] != ABSENT]]
        if len(lined.ranks) < 2 or (first["end"] > 0).any() or (first["issued"] <= 0).any():
            continue
        clocks = [alignment(run)[rank.number] for rank in lined.ranks]
        domains = {rank.clock_domain for rank in lined.ranks}
        error = 0.0 if len(domains) == 1 else 2 * max(clock.typical_error for clock in clocks)
        if error == float("inf"):
            continue
        positions = np.flatnonzero(
            (lined.rows != ABSENT).all(0) & np.isin(lined.column("op")[0], RENDEZVOUS)
        )
        issued = np.array(
            [
                clock.to_common(own)
                for clock, own in zip(clocks, lined.column("issued", positions), strict=True)
            ]
        )
        for rank, rows, lead in zip(
            lined.ranks, lined.rows[:, positions], issued.max(0) - issued, strict=True
        ):
            ends = estimates.setdefault(rank.number, rank.collectives["end"].copy())
            ends[rows] = rank.collectives["issued"][rows] + np.maximum(lead - int(error), 0)
    return estimates


def _covered(rank: Rank, estimated_ends: Rows | None, start: Rows, end: Rows) -> Rows:
    """How much of each interval lies within any of the rank's collectives."""
    rows = rank.collectives
    on_device = (rows["flags"] & CollectiveFlag.ON_DEVICE != 0) | (rows["issued"] <= 0)
    began = np.where(on_device & (rows["start"] > 0), rows["start"], rows["issued"])
    ended = rows["end"] if estimated_ends is None else estimated_ends
    known = (began > 0) & (ended > began) & (rows["state"] != State.FAILED)
    order = np.argsort(began[known], kind="stable")
    began, reach = began[known][order], np.maximum.accumulate(ended[known][order])
    if not len(began):
        return np.zeros(len(start), np.int64)
    began[1:] = np.maximum(began[1:], reach[:-1])  # what overlaps counts once
    before = np.concatenate([[0], np.cumsum(reach - began)])

    def until(times: Rows) -> Rows:
        last = np.searchsorted(began, times, "right")
        total: Rows = before[last] - np.where(last > 0, np.maximum(reach[last - 1] - times, 0), 0)
        return total

    return until(end) - until(start)
