"""Words for waits that lead to no rank."""

from rankscope.core.model.finding import Finding, Kind, known_step, locate, ranks_of
from rankscope.core.text import capitalized
from rankscope_flight_recorder.verdict import wording
from rankscope_flight_recorder.verdict.explain import tables
from rankscope_flight_recorder.verdict.job_state import JobState
from rankscope_flight_recorder.verdict.roots import Hang
from rankscope_flight_recorder.verdict.standing.agents import Agent
from rankscope_flight_recorder.verdict.standing.meetings import NEED_ALL
from rankscope_flight_recorder.verdict.standing.waits import Wait, WaitKind

_CHECK_THE_NETWORK = "Check the network and the devices. NCCL_DEBUG=INFO helps."


def explain(state: JobState, hang: Hang) -> Finding:
    devices = {node.rank for node in hang.ends if isinstance(node, Agent)}
    victims = state.waiting_for(hang.ends) | devices
    suspects = hang.unseen - victims
    wait = _foremost_wait(state, hang, victims)
    summary, advice = _words(state, wait, victims)
    if suspects:
        missing = wording.verb(suspects, "is", "are")
        waiting = f"{tables.waited(state, victims)} in {tables.what(state.run, wait)}"
        summary = f"{waiting}, and {missing} not accounted for"
        advice = (
            "Give the files of every host together. A rank that left none has often died first."
        )
    return Finding(
        Kind.STALL if suspects else Kind.HANG,
        capitalized(summary),
        known_step(wait.step),
        suspects=ranks_of(suspects),
        victims=ranks_of(victims),
        locations=locate(tables.wait_stacks(state, victims)),
        evidence=tables.evidence(tables.wait_rows(state, victims), *tables.caveats(state, victims)),
        advice=advice,
        _focus=tables.focus_on(state.run, wait),
    )


def _foremost_wait(state: JobState, hang: Hang, victims: set[int]) -> Wait:
    """If possible, one that no rank has queued behind something else."""
    waits_of = [state.waits[number] for number in sorted(victims) if number in state.waits]
    behind = {wait.meeting for waits in waits_of for wait in waits[1:]}
    return min(
        (wait for waits in waits_of for wait in waits),
        key=lambda wait: (
            wait.meeting not in hang.ends,
            not wait.meeting.unseen,
            wait.meeting in behind,
        ),
    )


def _words(state: JobState, wait: Wait, victims: set[int]) -> tuple[str, str]:
    run, waiting = state.run, tables.waited(state, victims)
    call = wording.the(tables.what(run, wait))
    if wait.kind is WaitKind.DEVICE:
        return (
            f"{waiting} for the device, which is in no recorded collective",
            "Look for a kernel that never ends, or a collective of another library.",
        )
    if wait.kind is WaitKind.UNRECORDED_CALL:
        return (
            f"{wording.verb(victims, 'waits', 'all wait')} for a collective or a device",
            "Stacks do not show whether the calls match. `rankscope run` records that.",
        )
    if wait.kind is WaitKind.MESSAGE:
        return f"{call} never finished, and {waiting}", _CHECK_THE_NETWORK
    if wait.row is None:
        return (
            f"every rank called {tables.what(run, wait)}, but it never finished, and {waiting}",
            "Check that the ranks pass the same arguments, and can reach each other.",
        )
    row = run.ranks[wait.rank].collective(wait.row)
    if row["op"] in NEED_ALL and len(_numbers_waited_in(state, victims, row["group"])) > 1:
        return (
            f"{waiting}, but not all in the same collective of their group",
            "Their counts differ, as after a skipped call. `rankscope run` shows where.",
        )
    how = "started on" if wait.meeting.has_started else "was issued by"
    who = (
        "every rank that the files show"
        if run.groups[row["group"]].members_inferred
        else "every rank"
    )
    return f"{call} {how} {who} but never finished, and {waiting}", _CHECK_THE_NETWORK


def _numbers_waited_in(state: JobState, ranks: set[int], group: int) -> set[int]:
    rows = (
        state.run.ranks[number].collective(wait.row)
        for number in ranks
        for wait in state.waits.get(number, ())
        if wait.row is not None and wait.kind is WaitKind.COLLECTIVE
    )
    return {int(row["seq"]) for row in rows if row["group"] == group}
