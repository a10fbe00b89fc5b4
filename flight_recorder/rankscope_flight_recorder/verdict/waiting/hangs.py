"""Waits that lead to no rank: everybody has entered, or the one who has not is out of sight."""

from rankscope.core.model.finding import Finding, Kind, known_step, locate, ranks_of
from rankscope.core.text import capitalized, columns, name_ranks
from rankscope_flight_recorder.verdict import wording
from rankscope_flight_recorder.verdict.waiting import evidence
from rankscope_flight_recorder.verdict.waiting.attendance import NEED_ALL
from rankscope_flight_recorder.verdict.waiting.situation import Situation
from rankscope_flight_recorder.verdict.waiting.waits import DEVICE_SYNC, Wait


def _foremost(situation: Situation, numbers: set[int]) -> list[Wait]:
    """The ranks' first waits, without those that another rank has queued behind something else."""
    behind = {wait.attendance for own in situation.waits.values() for wait in own[1:]}
    first = [situation.waits[number][0] for number in sorted(numbers)]
    return [wait for wait in first if wait.attendance not in behind] or first


def _are_out_of_step(situation: Situation, wait: Wait, numbers: set[int]) -> bool:
    """Whether a rank is already past a collective that none can finish alone."""
    if (
        wait.row is None
        or situation.run.ranks[wait.rank].collectives["op"][wait.row] not in NEED_ALL
    ):
        return False
    waits = (one for number in numbers for one in situation.waits[number])
    return any(
        one.group == wait.group and "collective" in one.where and one.seq != wait.seq
        for one in waits
    )


def hang(situation: Situation, numbers: set[int]) -> Finding:
    victims = numbers | situation.graph.waiting_for(numbers)
    waits = _foremost(situation, numbers)
    wait = max(waits, key=lambda one: (bool(one.attendance.unseen), one.what != DEVICE_SYNC))
    waiting = f"{name_ranks(victims)} waited{evidence.for_how_long(situation, victims)}"
    unseen = {
        one for attendance in {wait.attendance for wait in waits} for one in attendance.unseen
    } - victims
    # A host that waits for its device, while others wait for that host.
    syncing = (
        {
            one.rank
            for one in waits
            if one.what == DEVICE_SYNC and situation.graph.waiting_for([one.rank])
        }
        if len(victims) > len(numbers)
        else set()
    )
    if unseen:
        kind = Kind.STALL
        summary = (
            f"{waiting} in {wait.what}, and {wording.verb(unseen, 'is', 'are')} not accounted for"
        )
        advice = (
            "Give the files of every host together. A rank that left none has often died first."
        )
    elif syncing:
        kind = Kind.STALL
        summary = (
            f"{name_ranks(victims - syncing)} waited for {name_ranks(syncing)}, whose device does "
            "not finish"
        )
        advice = (
            "The device may run a kernel that never ends, or a collective that torch did not issue."
        )
    elif wait.what == DEVICE_SYNC:
        kind, summary = Kind.HANG, f"{waiting} for the device, with no collective known to be open"
        advice = (
            "Look for a kernel that never ends, or a collective in a CUDA graph or another library."
        )
    elif _are_out_of_step(situation, wait, victims):
        kind, summary = Kind.HANG, f"{waiting}, but not all in the same collective of their group"
        advice = "Their counts differ, as after a skipped call. `rankscope run` shows where."
    else:
        kind = Kind.HANG
        how = (
            "started on every rank but never finished"
            if wait.attendance.started
            else "was issued by every rank but never finished"
        )
        if wait.group is not None and situation.run.groups[wait.group].members_inferred:
            how = how.replace("every rank", "every rank that the input shows")
        how = "never finished" if wait.what.startswith(("send", "recv")) else how
        summary = f"{wording.the(wait.what)} {how}, and {waiting}"
        advice = "Check the network and the devices; NCCL_DEBUG=INFO helps."
        if wait.row is None:
            advice = "Check that the ranks pass the same arguments, and can reach each other."
    suspects = unseen or syncing
    lines = [
        *columns(evidence.wait_rows(situation, victims)),
        "",
        *evidence.caveats(situation, victims),
    ]
    return Finding(
        kind,
        capitalized(summary),
        known_step(wait.step),
        (),
        ranks_of(suspects),
        ranks_of(victims - suspects),
        locate(
            evidence.wait_stacks(situation, syncing),
            evidence.wait_stacks(situation, victims - syncing),
        ),
        tuple(lines if lines[-1] else lines[:-1]),
        advice,
        _focus=evidence.focus_on(wait),
    )
