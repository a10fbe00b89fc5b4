"""A rank is a host, a device and some helpers. Each has a standing, and edges to what it awaits."""

import enum
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from rankscope.core.model.causes import Cause
from rankscope.core.model.process import Fate
from rankscope.core.model.tables import UNKNOWN
from rankscope_flight_recorder.verdict.mismatch.divergence import Disagreement
from rankscope_flight_recorder.verdict.standing.activity import (
    STILL_AFTER_NS,
    Activity,
    awaits_a_thread,
    end_of,
    helpers_in_user_code,
    is_winding_up,
)
from rankscope_flight_recorder.verdict.standing.causes import OWN_FAILURES
from rankscope_flight_recorder.verdict.standing.meetings import Meeting
from rankscope_flight_recorder.verdict.standing.positions import Position, Positions
from rankscope_flight_recorder.verdict.standing.waits import Wait, WaitKind


class Part(enum.IntEnum):
    HOST = 0
    """The thread that trains."""
    DEVICE = 1
    HELPERS = 2
    """The rank's other threads, and its workers."""


class Agent(NamedTuple):
    rank: int
    part: Part = Part.HOST


Node = Agent | Meeting | Disagreement


class Status(enum.Enum):
    BLOCKED = "blocked"
    BUSY = "busy"
    HALTED = "halted"
    """It has stopped in the middle of something that needs nobody else any more."""
    FINISHED = "finished"
    FAILED = "failed"
    UNKNOWN = "unknown"


class Edge(NamedTuple):
    target: Node
    is_certain: bool = True
    wait: Wait | None = None


@dataclass(frozen=True)
class Standing:
    status: Status
    edges: tuple[Edge, ...] = ()


def standings(
    positions: Positions, causes: Mapping[int, Cause], past: Mapping[int, Disagreement]
) -> dict[Agent, Standing]:
    """`past` has, for a rank that owes its state to a disagreement, that disagreement."""
    rank_of_process = {
        (position.rank.process.host, position.rank.process.pid): number
        for number, position in positions.items()
    }
    standing_of = {}
    for number, position in positions.items():
        if number in past:
            host = _blocked(Edge(past[number]))
        else:
            connections = tuple(_connections(positions, position, rank_of_process))
            host = _host(position, causes[number], connections)
        is_gone = host.status in (Status.HALTED, Status.UNKNOWN) or position.has_exited
        shares_its_fate = is_gone or number in past or causes[number] in OWN_FAILURES
        device = _blocked(Edge(Agent(number))) if shares_its_fate else _device(position)
        standing_of[Agent(number)] = host
        standing_of[Agent(number, Part.DEVICE)] = device
        standing_of[Agent(number, Part.HELPERS)] = Standing(Status.BUSY)
    return standing_of


def _blocked(*edges: Edge) -> Standing:
    return Standing(Status.BLOCKED, edges)


def _host(position: Position, cause: Cause, connections: tuple[Edge, ...]) -> Standing:
    rank = position.rank
    if cause in OWN_FAILURES:
        return Standing(Status.FAILED)
    if position.is_frozen:
        return Standing(Status.HALTED)
    if position.is_stale or rank.ending.fate is Fate.DETACHED:
        return Standing(Status.UNKNOWN)
    if position.has_exited:
        return Standing(Status.FINISHED)
    edges = [Edge(wait.meeting, wait.is_certain, wait) for wait in position.host_waits]
    if position.awaits_device and not _device_keeps_up(position):
        is_syncing = position.activity is Activity.SYNCING
        is_all_we_know = position.device is None and position.activity.may_await_device
        edges.append(Edge(Agent(rank.number, Part.DEVICE), is_syncing or is_all_we_know))
    if edges or connections:
        return _blocked(*edges, *connections)
    if cause.is_cut_off:
        return Standing(Status.FAILED)
    return Standing(Status.FINISHED if is_winding_up(rank) else Status.BUSY)


def _device_keeps_up(position: Position) -> bool:
    """It is working through what its host gives it, so the host sets the pace."""
    if position.device is None or position.device_waits:
        return False
    return end_of(position.rank) - position.device.moved_at < STILL_AFTER_NS


def _device(position: Position) -> Standing:
    waits = position.device_waits
    if waits and waits[0].meeting.is_finished_by_most:
        return Standing(Status.HALTED)
    if waits:
        return _blocked(*(Edge(wait.meeting, wait.is_certain, wait) for wait in waits))
    if position.device is None or position.device.busy_streams:
        return Standing(Status.BUSY)
    return _blocked(Edge(Agent(position.rank.number)))


def _connections(
    positions: Positions,
    position: Position,
    rank_of_process: Mapping[tuple[str | None, int | None], int],
) -> Iterator[Edge]:
    """To the ranks at the other ends of the sockets, pipes and locks at which it waits."""
    rank, main = position.rank, position.rank.main_thread
    if main is None or position.host_waits or position.activity is Activity.AT_STORE:
        return
    # A thread that waits for a future or a queue may wait for what another thread is reading.
    for thread in rank.threads if position.activity is not Activity.AT_SOCKET else [main]:
        lineage = thread.kernel_wait.other_end if thread.kernel_wait else []
        owners = [rank_of_process.get((rank.process.host, pid)) for pid in lineage]
        number = next((owner for owner in owners if owner is not None), rank.number)
        if number == rank.number:
            continue
        peer = positions[number]
        is_served_by_helper = bool(peer.waits and helpers_in_user_code(peer.rank))
        is_worker = owners[0] is None
        part = Part.HELPERS if is_worker or is_served_by_helper else Part.HOST
        if thread is main or part is Part.HELPERS or awaits_a_thread(main.stack):
            meeting, step = Meeting(absent=frozenset([number])), rank.process.step
            wait = Wait(rank.number, WaitKind.CONNECTION, meeting, thread.stack, step, UNKNOWN)
            yield Edge(Agent(number, part), thread is main, wait)
