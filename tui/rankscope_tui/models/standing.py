"""What each rank is doing, and for how long it has not moved."""

from typing import NamedTuple

from rankscope.core.model.process import Capability, Fate
from rankscope.core.model.run import Rank, Run
from rankscope.core.model.tables import UNKNOWN
from rankscope_flight_recorder.verdict.job_state import job_state
from rankscope_flight_recorder.verdict.rank_states import RankState, rank_states
from rankscope_flight_recorder.verdict.standing.activity import end_of

SHOWN_AFTER_NS = 10**9
"""Shorter waits are a part of every step."""

_SILENT_AFTER_NS = 3 * 10**9
_MAY_LIVE = (Fate.RUNNING, Fate.UNKNOWN)


class Standstill(NamedTuple):
    length_ns: int
    is_waiting: bool = False
    is_silent: bool = False
    """The process lives and its heartbeat has stopped, as after SIGSTOP."""


def state_words(run: Run) -> dict[int, str]:
    """The verdict keeps the state in which a rank was stopped. One that is gone waits no more."""
    words = {}
    for number, state in rank_states(run).items():
        is_gone = state is RankState.WAITING and run.ranks[number].ending.fate not in _MAY_LIVE
        words[number] = "exited" if is_gone else state.value
    return words


def standstills(run: Run, now: int) -> dict[int, Standstill]:
    """Of the ranks that have not moved for a second. `now` is by this machine's clock."""
    state = job_state(run)
    awaited: set[int] = set()
    for meeting in {wait.meeting for waits in state.waits.values() for wait in waits}:
        awaited |= meeting.awaited
    still = {}
    for rank in run:
        if _is_silent(rank, now):
            standstill = Standstill(now - rank.process.last_seen, is_silent=True)
        elif rank.number in state.waits:
            standstill = Standstill(state.longest_wait([rank.number]), is_waiting=True)
        else:
            standstill = Standstill(_idle_for(run, rank, rank.number in awaited))
        if standstill.length_ns >= SHOWN_AFTER_NS:
            still[rank.number] = standstill
    return still


def last_progress(run: Run, rank: Rank) -> int:
    """When its host last ended a step or made a call, or its device last moved."""
    device = job_state(run).positions[rank.number].device
    times = [*rank.steps["end"][-1:].tolist(), device.moved_at if device else UNKNOWN]
    calls = rank.outline.excerpt
    return int(max(*times, calls["issued"].max(initial=UNKNOWN), calls["end"].max(initial=UNKNOWN)))


def _is_silent(rank: Rank, now: int) -> bool:
    """Only a process on this machine is known to be running, so the clocks are the same."""
    has_heartbeat = Capability.HEARTBEAT in rank.capabilities and rank.main_thread is not None
    is_late = now - rank.process.last_seen > _SILENT_AFTER_NS
    return has_heartbeat and is_late and rank.ending.fate is Fate.RUNNING


def _idle_for(run: Run, rank: Rank, is_awaited: bool) -> int:
    """A rank that nobody waits for must also stay on one line. It may be evaluating alone."""
    main = rank.main_thread
    if main is None or not (rank.ending.fate in _MAY_LIVE or rank.ending.stopped_by_us):
        return UNKNOWN
    since = last_progress(run, rank)
    if not is_awaited or since <= 0:
        since = max(since, main.since) if main.since > 0 else UNKNOWN
    return end_of(rank) - since if since > 0 else UNKNOWN
