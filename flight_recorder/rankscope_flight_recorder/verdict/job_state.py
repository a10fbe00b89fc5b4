"""The one graph of a job: every agent's standing, and who waits for whom."""

import enum
import functools
from collections.abc import Iterable

from rankscope.core.model.causes import Cause
from rankscope.core.model.frames import user_frame
from rankscope.core.model.process import Capability
from rankscope.core.model.run import Run
from rankscope.core.model.tables import UNKNOWN
from rankscope_flight_recorder.verdict.graph import WaitGraph
from rankscope_flight_recorder.verdict.mismatch.search import find_disagreements
from rankscope_flight_recorder.verdict.standing.activity import main_stack
from rankscope_flight_recorder.verdict.standing.agents import (
    Agent,
    Edge,
    Node,
    Part,
    Status,
    standings,
)
from rankscope_flight_recorder.verdict.standing.causes import OWN_FAILURES, settle_causes
from rankscope_flight_recorder.verdict.standing.meetings import Meeting
from rankscope_flight_recorder.verdict.standing.positions import Positions
from rankscope_flight_recorder.verdict.standing.waits import Wait, WaitKind


class Overdue(enum.IntEnum):
    """How much a rank's wait proves."""

    NOT = 0
    CUT_OFF = 1
    """Its connection broke. The awaited ranks need not have been late."""
    GAVE_UP = 2
    """It timed out, or the evidence is of a failure. So may every rank, once one has died."""
    LONG = 3


def job_state(run: Run) -> "JobState":
    return run.once(JobState)


class JobState:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.positions = Positions(run)
        self.causes = settle_causes(self.positions)
        self.disagreements, past = find_disagreements(self.positions, self.causes)
        self.standings = standings(self.positions, self.causes, past)
        self.waits: dict[int, list[Wait]] = {}
        """For each rank that is held up."""
        for number, position in self.positions.items():
            edges = self.standings[Agent(number)].edges
            connections = [
                edge.wait for edge in edges if isinstance(edge.target, Agent) and edge.wait
            ]
            if waits := position.waits + connections:
                self.waits[number] = waits
        self.edges = self._all_edges()
        self.graph = self.subgraph(self.edges, certain_only=False)

    def subgraph(self, nodes: Iterable[Node], *, certain_only: bool) -> WaitGraph[Node]:
        return WaitGraph(
            {
                node: [
                    edge.target
                    for edge in self.edges.get(node, ())
                    if edge.is_certain or not certain_only
                ]
                for node in nodes
            }
        )

    @functools.cached_property
    def overdue(self) -> dict[int, Overdue]:
        """For each rank that has waited too long, or was cut off."""
        levels = {number: self._overdue(number) for number in self.positions}
        return {number: level for number, level in levels.items() if level}

    def waiting_for(self, nodes: Iterable[Node]) -> set[int]:
        """The ranks that are held up by these, directly or not, without their own."""
        nodes = set(nodes)
        reached = self.graph.leading_to(nodes) - nodes
        hosts = {
            node.rank for node in reached if isinstance(node, Agent) and node.part is Part.HOST
        }
        return hosts - {node.rank for node in nodes if isinstance(node, Agent)}

    def main_wait(self, number: int) -> Wait:
        """Of a rank's waits, one for somebody, and if possible the one on whose line it stands."""
        line = user_frame(main_stack(self.run.ranks[number]))
        return min(
            self.waits[number],
            key=lambda wait: (not wait.meeting.awaited, user_frame(wait.stack) != line),
        )

    def longest_wait(self, ranks: Iterable[int]) -> int:
        waits = (wait for number in ranks for wait in self.waits.get(number, ()))
        return max(map(self.positions.lasted, waits), default=UNKNOWN)

    def _overdue(self, number: int) -> Overdue:
        waits, cause = self.positions[number].waits, self.causes[number]
        if any(map(self.positions.is_long, waits)):
            return Overdue.LONG
        if cause is Cause.TIMEOUT:
            return Overdue.GAVE_UP
        # A rank whose connection broke is not waiting, though its stack says so.
        if cause is Cause.LOST_PEER:
            waits = [wait for wait in waits if wait.kind is not WaitKind.UNRECORDED_CALL]
        if waits and Capability.AFTER_FAILURE in self.run.ranks[number].capabilities:
            return Overdue.GAVE_UP
        return Overdue.CUT_OFF if cause is Cause.LOST_PEER else Overdue.NOT

    def _all_edges(self) -> dict[Node, tuple[Edge, ...]]:
        edges: dict[Node, tuple[Edge, ...]] = {}
        # These may have issued an open call, but will never take part in it.
        lost = {
            agent.rank: agent
            for agent, standing in self.standings.items()
            if standing.status is Status.HALTED
            or (standing.status is Status.FAILED and self.causes[agent.rank] in OWN_FAILURES)
        }
        for agent, standing in self.standings.items():
            edges[agent] = standing.edges
            for meeting in (edge.target for edge in standing.edges):
                if isinstance(meeting, Meeting) and meeting not in edges:
                    awaited = {Agent(number) for number in meeting.absent}
                    awaited |= {Agent(number, Part.DEVICE) for number in meeting.queued}
                    awaited |= {lost[number] for number in lost.keys() & meeting.members}
                    edges[meeting] = tuple(map(Edge, sorted(awaited)))
        return edges
