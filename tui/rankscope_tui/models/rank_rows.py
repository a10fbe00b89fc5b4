"""A row of facts for each rank."""

from typing import NamedTuple

import numpy as np

from rankscope.core.model.collectives import OPEN_STATES, State
from rankscope.core.model.finding import Focus
from rankscope.core.model.frames import Frame, Stack, user_frame
from rankscope.core.model.run import Rank, Run
from rankscope.core.model.tables import UNKNOWN
from rankscope_flight_recorder.verdict import wording
from rankscope_flight_recorder.verdict.job_state import job_state
from rankscope_flight_recorder.verdict.rank_states import rank_states
from rankscope_flight_recorder.verdict.standing.activity import main_stack
from rankscope_profiler.summary.memory import memory_figures
from rankscope_tui.reading import Reading


class RankRow(NamedTuple):
    number: int
    state: str
    host: str = ""
    step: int = UNKNOWN
    collective: str = ""
    group: str = ""
    memory: int = UNKNOWN
    stack: Stack = ()
    frame: Frame | None = None
    focus: Focus | None = None
    """Its collective."""


def rank_rows(reading: Reading) -> list[RankRow]:
    run = reading.run
    return [
        _row(run, run.ranks[number], state.value)
        if number in run.ranks
        else RankRow(number, state.value)
        for number, state in reading.derived(rank_states).items()
    ]


def current_row(run: Run, rank: Rank) -> int:
    """The collective that it waits in, else its oldest unfinished one, else its last, else -1."""
    state = job_state(run)
    row = state.main_wait(rank.number).row if rank.number in state.waits else None
    if row is not None:
        return row
    unfinished = np.flatnonzero(np.isin(rank.collectives["state"], OPEN_STATES))
    return int(unfinished[0]) if len(unfinished) else len(rank.collectives) - 1


def _row(run: Run, rank: Rank, state: str) -> RankRow:
    memory, step, collective, group = memory_figures(rank), rank.process.step, "", ""
    focus = None
    if (index := current_row(run, rank)) >= 0:
        row = rank.collectives[index]
        collective = wording.operation(row) + (f" #{row['seq']}" if row["seq"] > 0 else "")
        collective = f"in {collective}" if row["state"] in OPEN_STATES else collective
        collective += " failed" if row["state"] == State.FAILED else ""
        group, step = run.groups[row["group"]].label, max(step, int(row["step"]))
        focus = Focus(int(row["issued"]), rank.number, int(row["group"]), int(row["seq"]))
    if step == UNKNOWN and len(rank.steps):
        step = int(rank.steps["step"][-1])
    held = memory.allocated_bytes if memory else UNKNOWN
    host, stack = rank.process.host or "", main_stack(rank)
    return RankRow(
        rank.number, state, host, step, collective, group, held, stack, user_frame(stack), focus
    )
