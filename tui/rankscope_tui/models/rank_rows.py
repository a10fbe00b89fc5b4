"""A row of facts for each rank."""

from typing import NamedTuple

import numpy as np

from rankscope.core.model.collectives import OPEN_STATES, State
from rankscope.core.model.finding import Focus
from rankscope.core.model.frames import Frame, Stack, user_frame
from rankscope.core.model.run import Rank, Run
from rankscope.core.model.tables import UNKNOWN
from rankscope_flight_recorder.verdict import wording
from rankscope_flight_recorder.verdict.explain.tables import what
from rankscope_flight_recorder.verdict.job_state import job_state
from rankscope_flight_recorder.verdict.standing.activity import Activity, main_stack
from rankscope_flight_recorder.verdict.standing.positions import Position
from rankscope_flight_recorder.verdict.standing.waits import Wait
from rankscope_profiler.summary.memory import memory_figures
from rankscope_tui.models.standing import standstills, state_words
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
    still_ns: int = UNKNOWN
    """For how long it has not moved."""
    on_host: str = ""
    on_device: str = ""
    """Both are empty unless the input tells a device's progress from its host's."""
    device_step: int = UNKNOWN


def rank_rows(reading: Reading) -> list[RankRow]:
    run, rows = reading.run, []
    still = reading.derived(standstills, reading.began)
    for number, state in reading.derived(state_words).items():
        if number not in run.ranks:
            rows.append(RankRow(number, state))
            continue
        row = _with_device(run, _row(run, run.ranks[number], state))
        rows.append(row._replace(still_ns=still[number].length_ns) if number in still else row)
    return rows


def current_row(run: Run, rank: Rank) -> int:
    """The collective that it waits in, else its oldest unfinished one, else its last, else -1."""
    state = job_state(run)
    row = state.main_wait(rank.number).row if rank.number in state.waits else None
    if row is not None:
        return row
    outline = rank.outline
    unfinished = outline.where(np.isin(outline.kinds["state"], OPEN_STATES))
    return int(unfinished[0]) if len(unfinished) else len(outline) - 1


def _row(run: Run, rank: Rank, state: str) -> RankRow:
    memory, step, collective, group = memory_figures(rank), rank.process.step, "", ""
    focus = None
    if (index := current_row(run, rank)) >= 0:
        row = rank.collective(index)
        collective = wording.operation(row) + (f" #{row['seq']}" if row["seq"] > 0 else "")
        if row["state"] in OPEN_STATES:
            collective = f"{'was in' if state == 'exited' else 'in'} {collective}"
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


def _with_device(run: Run, row: RankRow) -> RankRow:
    position = job_state(run).positions[row.number]
    device = position.device
    if device is None or position.has_exited:
        return row
    on_device = "computing" if device.busy_streams else "idle"
    if position.device_waits:
        on_device = _waiting_in(run, position.device_waits[0])
    on_host = _host_activity(run, position)
    return row._replace(on_host=on_host, on_device=on_device, device_step=device.step)


def _host_activity(run: Run, position: Position) -> str:
    if position.host_waits:
        return _waiting_in(run, position.host_waits[0])
    if position.activity is Activity.SYNCING:
        return "waits for device"
    if position.activity in (Activity.LOADING_DATA, Activity.POLLING, Activity.AT_STORE):
        return str(position.activity.value)
    frame = user_frame(main_stack(position.rank))
    return f"at {frame.place}" if frame else "running"


def _waiting_in(run: Run, wait: Wait) -> str:
    seq = 0 if wait.row is None else run.ranks[wait.rank].collective(wait.row)["seq"]
    return f"in {what(run, wait)}" + (f" #{seq}" if seq > 0 else "")
