"""A cycle of waits is a deadlock, unless one of its uncertain edges is not a real wait."""

from dataclasses import dataclass

from rankscope.core.model.vote import vote
from rankscope_flight_recorder.verdict.blame import Blame, break_tie
from rankscope_flight_recorder.verdict.history import Habit, History
from rankscope_flight_recorder.verdict.job_state import JobState
from rankscope_flight_recorder.verdict.standing.agents import Agent, Node
from rankscope_flight_recorder.verdict.standing.waits import Wait


@dataclass(frozen=True)
class WaitCycle:
    nodes: frozenset[Node]
    waits: dict[int, Wait]
    """Each rank's wait within the cycle."""
    blame: Blame


def stuck_agent_in(state: JobState, nodes: frozenset[Node]) -> Agent | None:
    """The one agent that need not be waiting, if the ranks call as they always did.

    An order of calls that has worked before is no deadlock. So an agent with an asynchronous call
    open, such as a receive that it posted early, is stuck in something else.
    """
    ends = state.subgraph(nodes, certain_only=True).ends(nodes)
    agents = [node for end in ends for node in end]
    if len(agents) != 1 or not isinstance(agent := agents[0], Agent):
        return None
    waits = _waits_within(state, nodes)
    # A rank that skipped the awaited call may be a step further by now.
    first_step = min((wait.step for wait in waits.values()), default=None)
    habits = {
        number: History(state.run.ranks[number], wait.row, first_step).habit_in_its_step()
        for number, wait in waits.items()
        if wait.row is not None
    }
    if agent.rank not in habits:
        return agent
    others_kept_theirs = all(
        habit is Habit.KEPT for number, habit in habits.items() if number != agent.rank
    )
    return agent if others_kept_theirs and habits[agent.rank] is not Habit.BROKEN else None


def wait_cycle(state: JobState, nodes: frozenset[Node]) -> WaitCycle:
    """A majority comes first: at a job's first checkpoint, it is the others that break a habit."""
    certain = [end for end in state.subgraph(nodes, certain_only=True).ends(nodes) if len(end) > 1]
    nodes = min(certain, key=lambda end: min(_waits_within(state, end)), default=nodes)
    waits = _waits_within(state, nodes)
    meeting_of = {number: wait.meeting for number, wait in waits.items()}
    most = meeting_of[vote(meeting_of, alike=state.run.lookalikes.in_place).sides[0][0]]
    rest = {number for number, wait in waits.items() if wait.meeting is not most}
    # Those that the rest do not wait for are in no conflict with them, and have no say.
    voters = rest.union(*(waits[number].meeting.awaited & waits.keys() for number in rest))
    alike = {number: witness for number, witness in most.alike.items() if witness in rest}
    for meeting in {meeting_of[number] for number in rest}:
        alike = {**meeting.alike, **alike}
    outcome = vote({number: number in rest for number in voters}, len(most.unseen), alike)
    if set(outcome.culprits) == rest == most.awaited:
        return WaitCycle(nodes, waits, Blame.of_vote(outcome))
    rows = {number: wait.row for number, wait in waits.items() if wait.row is not None}
    if len(rows) < len(waits):
        return WaitCycle(nodes, waits, Blame.on(waits, is_proven=False))
    return WaitCycle(nodes, waits, break_tie(state.run, rows))


def _waits_within(state: JobState, nodes: frozenset[Node]) -> dict[int, Wait]:
    waits: dict[int, Wait] = {}
    for agent in sorted(node for node in nodes if isinstance(node, Agent)):
        for edge in sorted(state.edges[agent], key=lambda edge: not edge.is_certain):
            if edge.wait and edge.target in nodes:
                waits.setdefault(agent.rank, edge.wait)
    return waits
