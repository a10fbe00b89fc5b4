"""Which of the agents at which waits end are to blame, and which may be waiting unseen."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from rankscope.core.model.frames import user_frame
from rankscope.core.model.kernel_waits import Blocker
from rankscope.core.model.process import Capability, Fate
from rankscope.core.model.run import Rank
from rankscope.core.timing.alignment import final_alignment
from rankscope_flight_recorder.verdict.job_state import JobState
from rankscope_flight_recorder.verdict.standing.activity import (
    Activity,
    helpers_in_user_code,
    main_stack,
    thread_activity,
)
from rankscope_flight_recorder.verdict.standing.agents import Agent, Part, Status
from rankscope_flight_recorder.verdict.standing.meetings import Meeting
from rankscope_flight_recorder.verdict.standing.positions import hang_after_ns

_MAY_AWAIT_A_RANK = (Activity.AT_STORE, Activity.POLLING, Activity.SYNCING, Activity.COMMUNICATING)


@dataclass(frozen=True)
class Stall:
    agents: tuple[Agent, ...]
    """They stand in the same place."""
    is_proven: bool
    other_suspects: tuple[int, ...] = ()
    """Ranks for which the agents may be waiting where we cannot see, or the other way round."""
    at_store: tuple[int, ...] = ()
    """Ranks that wait at torch's store, presumably for the agents."""


def find_stalls(state: JobState, agents: Sequence[Agent], *, has_other_cause: bool) -> list[Stall]:
    """An agent that may itself wait for a rank is convicted only if it can wait for none."""
    open_ended = [agent for agent in agents if _is_open_ended(state, agent)]
    plain = [agent for agent in agents if agent not in open_ended]
    at_store = [agent for agent in open_ended if _activity(state, agent) is Activity.AT_STORE]
    if len(at_store) == len(agents):
        at_store = []
    unsure = [agent for agent in open_ended if agent not in at_store]
    if plain:
        first, *rest = _alike(state, plain)
        return [replace(first, other_suspects=_ranks(unsure), at_store=_ranks(at_store)), *rest]
    if has_other_cause or not unsure:
        return []
    first, *rest = _alike(state, unsure)
    others = {agent.rank for stall in rest for agent in stall.agents} | _unawaited(state, agents)
    if _activity(state, first.agents[0]) is not Activity.UNKNOWN:  # so it does wait for something
        others.update(set(state.run.missing_ranks).difference(state.run.lookalikes.in_place))
    # Kernels that communicate by themselves spin on all devices while one is stuck.
    are_several_devices = first.agents[0].part is Part.DEVICE and len(first.agents) > 1
    is_proven = first.is_proven and not others and not are_several_devices
    return [Stall(first.agents, is_proven, tuple(sorted(others)), _ranks(at_store))]


def _ranks(agents: Sequence[Agent]) -> tuple[int, ...]:
    return tuple(agent.rank for agent in agents)


def _activity(state: JobState, agent: Agent) -> Activity | None:
    return state.positions[agent.rank].activity if agent.part is Part.HOST else None


def _is_open_ended(state: JobState, agent: Agent) -> bool:
    if state.standings[agent].status in (Status.HALTED, Status.UNKNOWN):
        return False
    if agent.part is Part.DEVICE:
        return True  # it may be in a collective that torch did not issue
    rank, activity = state.run.ranks[agent.rank], _activity(state, agent)
    main = rank.main_thread
    kernel_wait = main.kernel_wait if main else None
    if activity is Activity.AT_SOCKET:
        # Even a server outside the job may only pass on what another rank is to send.
        is_its_own_worker = kernel_wait and rank.process.pid in kernel_wait.other_end
        return not is_its_own_worker
    if (
        kernel_wait
        and kernel_wait.blocker is Blocker.LOCK
        and _has_thread_reading_a_rank(state, rank)
    ):
        return True
    if activity is Activity.UNKNOWN:  # it stands on a line, and nobody has asked the kernel why
        return main is not None and main.since > 0 and kernel_wait is None
    return activity in _MAY_AWAIT_A_RANK


def _has_thread_reading_a_rank(state: JobState, rank: Rank) -> bool:
    neighbours = (other for other in state.run if other.process.host == rank.process.host)
    pids = {other.process.pid for other in neighbours if other is not rank}
    waits = (thread.kernel_wait for thread in rank.threads if thread.kernel_wait)
    return any(not pids.isdisjoint(wait.other_end[:1]) for wait in waits)


def _unawaited(state: JobState, agents: Sequence[Agent]) -> set[int]:
    """Ranks that could be at the other end of an unseen wait, as they do not wait themselves."""
    free = {
        agent.rank
        for agent, standing in state.standings.items()
        if agent.part is Part.HOST and standing.status in (Status.BUSY, Status.UNKNOWN)
        if _activity(state, agent) is not Activity.COMMUNICATING
    }
    return free - set(_ranks(agents))


def _alike(state: JobState, agents: Sequence[Agent]) -> list[Stall]:
    doubted = {
        number
        for node in state.edges
        if isinstance(node, Meeting) and not node.is_proven
        for number in node.absent
    }
    agents_at: dict[tuple[Part, object, bool], list[Agent]] = {}
    for agent in agents:
        line = (
            None
            if agent.part is Part.DEVICE
            else user_frame(main_stack(state.run.ranks[agent.rank]))
        )
        is_proven = agent.rank not in doubted and _is_proven(state, agent)
        agents_at.setdefault((agent.part, line, is_proven), []).append(agent)
    return [Stall(tuple(alike), is_proven) for (*_, is_proven), alike in agents_at.items()]


def _is_proven(state: JobState, agent: Agent) -> bool:
    """Unless its record is current and whole, it may be waiting where we cannot see."""
    rank, status = state.run.ranks[agent.rank], state.standings[agent].status
    if status in (Status.UNKNOWN, Status.FAILED) or _activity(state, agent) is Activity.SYNCING:
        return False
    if agent.part is Part.HELPERS:
        activities = {thread_activity(rank, thread) for thread in helpers_in_user_code(rank)}
        return bool(activities - {Activity.AT_SOCKET})  # at a socket, it may await its client
    is_a_copy = rank.ending.fate is Fate.UNKNOWN and Capability.HEARTBEAT in rank.capabilities
    if is_a_copy and not final_alignment(state.run)[rank.number].aligned and len(rank.outline):
        # With no common clock, only its own can show that the copy is not simply old.
        silence = rank.process.last_seen - int(rank.outline.excerpt["issued"].max())
        return silence >= hang_after_ns(state.run) // 2
    return True
