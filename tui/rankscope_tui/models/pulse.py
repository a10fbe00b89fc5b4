"""Whether a job is moving, in a few figures."""

from typing import NamedTuple

import numpy as np

from rankscope.core.model.columns import median
from rankscope.core.model.frames import Frame, user_frame
from rankscope.core.model.run import Rank, Run
from rankscope.core.model.tables import UNKNOWN, Rows
from rankscope.core.model.values import step_values
from rankscope.core.timing.device_steps import step_lengths
from rankscope.core.timing.phases import startup_steps
from rankscope.core.timing.step_times import step_times
from rankscope_flight_recorder.verdict.explain.tables import what
from rankscope_flight_recorder.verdict.job_state import job_state
from rankscope_flight_recorder.verdict.standing.activity import end_of, main_stack
from rankscope_profiler.summary.memory import Memory, memory_figures
from rankscope_tui.models.standing import standstills
from rankscope_tui.models.step_curves import StepCurve, finished_steps, step_time_curve

_RECENT_STEPS = 50
_FEWEST_STEPS = 5
_WORTH_NAMING = 0.05
_SHARE_OF_STEPS = 0.75


class Slowest(NamedTuple):
    rank: int | None
    """None if no rank stands out."""
    excess_ns: int = 0


class StillRanks(NamedTuple):
    ranks: tuple[int, ...]
    length_ns: int
    frame: Frame | None
    call: str
    """What they wait in. Empty if they do not wait."""
    is_silent: bool


class Pulse(NamedTuple):
    step: int
    """The one that the rearmost rank is in, or would have begun."""
    step_ns: int
    """The median of the latest steps. Like `step` and `since_step_ns`, it may be UNKNOWN."""
    since_step_ns: int
    curve: StepCurve | None
    slowest: Slowest | None
    fullest: tuple[int, Memory] | None
    loss: float | None
    """The mean of the ranks' latest."""
    still: list[StillRanks]
    """Those that wait come last."""


def pulse(run: Run, now: int) -> Pulse:
    step = step_ns = since_step_ns = UNKNOWN
    curve = None
    if rank := _rearmost(run):
        step, rows = _step_of(run, rank), finished_steps(run, rank)
        if curve := step_time_curve(run, rank):
            step = step if step >= 0 else int(rows["step"][-1]) + 1
            step_ns = _recent_step_time(run, rank, rows)
            since_step_ns = max(end_of(rank) - int(rows["end"][-1]), UNKNOWN)
    memories = [(rank.number, memory) for rank in run if (memory := memory_figures(rank))]
    fullest = max(memories, key=lambda entry: entry[1].peak_allocated_bytes, default=None)
    losses = [series.values[-1] for rank in run if (series := step_values(rank).get("loss"))]
    loss = float(sum(map(float, losses)) / len(losses)) if losses else None
    still = _still_ranks(run, now)
    return Pulse(step, step_ns, since_step_ns, curve, _slowest(run), fullest, loss, still)


def _recent_step_time(run: Run, rank: Rank, rows: Rows) -> int:
    times, _, is_true = step_lengths(run, rank, rows)
    after_startup = is_true & (np.arange(len(times)) >= startup_steps(rows))
    return median(times[after_startup if after_startup.any() else is_true][-_RECENT_STEPS:])


def _step_of(run: Run, rank: Rank) -> int:
    """The host may be many steps ahead of its device."""
    device = job_state(run).positions[rank.number].device
    return device.step if device and device.step >= 0 else rank.process.step


def _rearmost(run: Run) -> Rank | None:
    """A rank that never steps, as one that only evaluates, is not behind."""
    return min(run, key=lambda rank: (_step_of(run, rank) <= 0, _step_of(run, rank)), default=None)


def _slowest(run: Run) -> Slowest | None:
    """By its own work in the latest ordinary steps, where it is the slowest in most of them."""
    times = step_times(run)
    columns = np.flatnonzero(times.is_ordinary)[-_RECENT_STEPS:] if times else ()
    if times is None or len(columns) < _FEWEST_STEPS:
        return None
    whole = times.end[:, columns] - times.start[:, columns]
    work = whole - times.waiting[:, columns]
    row = int(np.median(work, axis=1).argmax())
    excess = work[row] - np.median(np.delete(work, row, axis=0), axis=0)
    is_slow = excess > _WORTH_NAMING * np.median(whole)
    if is_slow.mean() < _SHARE_OF_STEPS:
        return Slowest(None)
    return Slowest(times.ranks[row].number, int(np.median(excess)))


def _still_ranks(run: Run, now: int) -> list[StillRanks]:
    state, still = job_state(run), standstills(run, now)
    alike: dict[tuple[Frame | None, str, bool], list[int]] = {}
    for number, standstill in still.items():
        stack, call = main_stack(run.ranks[number]), ""
        if standstill.is_waiting:
            wait = state.main_wait(number)
            stack, call = wait.stack, what(run, wait)
        alike.setdefault((user_frame(stack), call, standstill.is_silent), []).append(number)
    groups = [
        StillRanks(tuple(ranks), max(still[number].length_ns for number in ranks), *key)
        for key, ranks in alike.items()
    ]
    return sorted(groups, key=lambda group: (bool(group.call), len(group.ranks)))
