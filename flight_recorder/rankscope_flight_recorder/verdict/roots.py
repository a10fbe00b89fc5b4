"""Follows the graph from every wait that is overdue to its roots. Each root is one finding."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from rankscope.core.model.causes import Cause
from rankscope.core.model.frames import user_frame
from rankscope.core.model.process import Capability, Ending, Fate
from rankscope.core.model.run import Rank
from rankscope.core.timing.alignment import error_at_end
from rankscope_flight_recorder.verdict.blame import Blame
from rankscope_flight_recorder.verdict.cycles import WaitCycle, stuck_agent_in, wait_cycle
from rankscope_flight_recorder.verdict.job_state import JobState, Overdue
from rankscope_flight_recorder.verdict.mismatch.divergence import Disagreement
from rankscope_flight_recorder.verdict.mismatch.finishing import EarlyFinish, early_finish
from rankscope_flight_recorder.verdict.stalls import Stall, find_stalls
from rankscope_flight_recorder.verdict.standing.agents import Agent, Node, Part, Status
from rankscope_flight_recorder.verdict.standing.causes import OWN_FAILURES, ended_at, is_mute
from rankscope_flight_recorder.verdict.standing.meetings import Meeting

_PROVEN_AFTER_NS = 10**9  # the dumps of a live job are not read at the same instant
_VARYING_PARTS = re.compile(r"\d+|'.*?'")


@dataclass(frozen=True)
class Crash:
    ranks: tuple[Rank, ...]
    """They failed alike, in this order."""
    blame: Blame


@dataclass(frozen=True)
class UnplacedCrash:
    """In a log that does not say whose failure it is."""

    ending: Ending


@dataclass(frozen=True)
class Hang:
    """Waits that lead to no rank: all have come, or those that have not are out of sight."""

    ends: frozenset[Node]
    unseen: frozenset[int]


@dataclass(frozen=True)
class LostContact:
    """Connections broke, and no rank is known to have failed first."""

    ranks: tuple[int, ...]
    blame: Blame


Root = Disagreement | Crash | UnplacedCrash | Stall | WaitCycle | Hang | LostContact


@dataclass
class _Ends:
    """Where some waits lead, apart from disagreements and crashes."""

    finished: set[int] = field(default_factory=set)
    busy: list[Agent] = field(default_factory=list)
    cycles: list[frozenset[Node]] = field(default_factory=list)
    meetings: list[Meeting] = field(default_factory=list)
    cut_off: list[Agent] = field(default_factory=list)


def find_roots(state: JobState) -> list[Root]:
    roots: list[Root] = [*state.disagreements, *_crashes(state)]
    unplaced = [ending for ending in state.run.unplaced_endings if ending.cause in OWN_FAILURES]
    if unplaced and not roots:
        return [UnplacedCrash(unplaced[0])]
    # When one rank fails, the others stop wherever they are, and some are bound to be behind.
    finish = _finish(state, _ends(state, Overdue.LONG if roots else Overdue.CUT_OFF))
    roots += [finish] if finish else []
    ends = _ends(state, Overdue.LONG if roots else Overdue.GAVE_UP)
    ends.cycles += [cycle for cycle in _proven_cycles(state) if cycle not in ends.cycles]
    roots += [wait_cycle(state, cycle) for cycle in ends.cycles]
    busy = ends.busy + ([] if finish else [Agent(number) for number in sorted(ends.finished)])
    if _holds_others_up(state, busy):
        roots += find_stalls(state, busy, has_other_cause=bool(roots))
    # Where there is a cause, a collective that everybody entered is held up by it too.
    if not roots and (busy or ends.meetings):
        unseen = frozenset(number for meeting in ends.meetings for number in meeting.unseen)
        return [Hang(frozenset([*busy, *ends.meetings]), unseen)]
    return roots or _lost_contact(state)


def _ends(state: JobState, least: Overdue) -> _Ends:
    starts = [Agent(number) for number, level in state.overdue.items() if level >= least]
    # A rank that is out of step goes on to wait in the wrong places, and to finish too early.
    out_of_step = {number for each in state.disagreements for number in each.blame.blamed}
    ends = _Ends()
    for nodes in state.graph.ends(starts):
        node = stuck_agent_in(state, nodes) if len(nodes) > 1 else next(iter(nodes))
        ranks = {node.rank for node in nodes if isinstance(node, Agent)}
        status = state.standings[node].status if isinstance(node, Agent) else None
        if node is None and out_of_step.isdisjoint(ranks):
            ends.cycles.append(nodes)
        elif isinstance(node, Meeting):
            ends.meetings.append(node)
        elif not isinstance(node, Agent) or state.causes[node.rank] in OWN_FAILURES:
            continue
        elif status is Status.FINISHED:
            ends.finished.add(node.rank)
        elif status is Status.FAILED and not state.waiting_for([node]):
            ends.cut_off.append(node)
        else:
            ends.busy.append(node)
    if not out_of_step.isdisjoint(ends.finished | state.waiting_for(map(Agent, ends.finished))):
        ends.finished.clear()
    ends.busy.sort()
    return ends


def _holds_others_up(state: JobState, agents: Sequence[Agent]) -> bool:
    """If not, every device is in work of its own, and nothing tells one from the others."""
    are_all_devices = all(
        agent.part is Part.DEVICE and state.standings[agent].status is Status.BUSY
        for agent in agents
    )
    return not are_all_devices or len(agents) < len(state.run.ranks)


def _proven_cycles(state: JobState) -> list[frozenset[Node]]:
    """Those that no amount of waiting can undo, so they need not have lasted long."""
    if state.disagreements:
        return []
    cycles = []
    for nodes in state.graph.ends(Agent(number) for number in state.waits):
        edges = [edge for node in nodes for edge in state.edges.get(node, ())]
        waits = [edge.wait for edge in edges if edge.wait]
        is_settled = all(state.positions.lasted(wait) >= _PROVEN_AFTER_NS for wait in waits)
        if len(nodes) > 1 and is_settled and all(edge.is_certain for edge in edges):
            cycles.append(nodes)
    return cycles


def _finish(state: JobState, ends: _Ends) -> EarlyFinish | None:
    """None also if the ranks in the wrong are still there: they are stuck on their way out."""
    if not ends.finished:
        return None
    waiting = state.waiting_for(map(Agent, ends.finished))
    waits = [wait for number in sorted(waiting) for wait in state.waits.get(number, ())]
    finish = early_finish(state.run, frozenset(ends.finished), waits)
    have_left = any(state.positions[number].has_exited for number in ends.finished)
    return finish if have_left or set(finish.blame.culprits) != ends.finished else None


def _crashes(state: JobState) -> list[Crash]:
    run = state.run
    crashed = [
        rank
        for rank in run
        if state.causes[rank.number] in OWN_FAILURES
        and state.standings[Agent(rank.number)].status is Status.FAILED
    ]
    ranks_alike: dict[object, list[Rank]] = {}
    for rank in sorted(crashed, key=lambda rank: ended_at(run, rank)):
        ending = rank.ending
        line = None if ending.cause is Cause.KILLED else user_frame(ending.stack)
        # Messages of one cause differ in their numbers and quoted names.
        gist = _VARYING_PARTS.sub("", ending.message.strip().partition("\n")[0])[:40]
        key = (ending.fate, ending.error_type, ending.signal, line, gist)
        ranks_alike.setdefault(key, []).append(rank)
    return [
        Crash(tuple(ranks), _blame_for_crash(state, ranks, crashed))
        for ranks in ranks_alike.values()
    ]


def _blame_for_crash(state: JobState, ranks: list[Rank], crashed: list[Rank]) -> Blame:
    run, first = state.run, ranks[0]
    numbers = [rank.number for rank in ranks]
    if not is_mute(first) or first.ending.out_of_memory_kill:
        return Blame.on(numbers, is_proven=True)
    if len(ranks) == run.world_size != 1 and first.ending.cause is Cause.KILLED:
        return Blame()  # the whole job was killed at one stroke
    # A launcher kills those that are left, so such an end convicts only if it came first.
    is_unordered = first.ending.time > 0 and any(
        error_at_end(run, first.number, other.number, first.ending.time) == float("inf")
        for other in crashed
    )
    return Blame.on(numbers, is_proven=not is_unordered)


def _lost_contact(state: JobState) -> list[Root]:
    run = state.run
    cut_off = [number for number, cause in state.causes.items() if cause.is_cut_off]
    if not cut_off:
        endings = [ending for ending in run.unplaced_endings if ending.cause.is_cut_off]
        return [UnplacedCrash(ending) for ending in endings[:1]]
    if any(map(_was_stopped_from_outside, run)):
        return []
    unseen = [number for number in run.missing_ranks if number not in run.lookalikes.in_place]
    silent = [*unseen, *_ranks_without_ending(run)]
    ends = _ends(state, Overdue.CUT_OFF)
    awaited = {agent.rank for agent in ends.busy} - set(cut_off) | ends.finished
    # With no network in between and no rank gone, a live one must have closed its connections.
    is_proven = (
        not silent
        and len(awaited) == 1
        and len({rank.process.host for rank in run}) == 1
        and run.ranks.keys() - state.waits.keys() == awaited
        and Capability.HEARTBEAT in run.ranks[min(awaited)].capabilities
    )
    return [LostContact(tuple(cut_off), Blame.on(silent or awaited, is_proven=is_proven))]


def _was_stopped_from_outside(rank: Rank) -> bool:
    is_recorded = Capability.HEARTBEAT in rank.capabilities
    return is_recorded and rank.ending.cause.is_request and not rank.ending.sent_by_parent


def _ranks_without_ending(ranks: Iterable[Rank]) -> list[int]:
    return [
        rank.number
        for rank in ranks
        if Capability.HEARTBEAT in rank.capabilities and rank.ending.fate is Fate.UNKNOWN
    ]
