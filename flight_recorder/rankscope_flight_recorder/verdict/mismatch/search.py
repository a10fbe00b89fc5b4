"""Every first disagreement, which of those are causes, and which ranks owe their state to one."""

from collections.abc import Mapping

from rankscope.core.model.causes import Cause
from rankscope.core.model.run import Run
from rankscope.core.timing.alignment import alignment
from rankscope.core.timing.matching import LinedUp, line_up
from rankscope_flight_recorder.verdict.mismatch.arguments import first_argument_mismatch
from rankscope_flight_recorder.verdict.mismatch.call_sites import first_call_site_mismatch
from rankscope_flight_recorder.verdict.mismatch.complaints import find_complaint
from rankscope_flight_recorder.verdict.mismatch.creations import creation_mismatch
from rankscope_flight_recorder.verdict.mismatch.divergence import Disagreement, Divergence
from rankscope_flight_recorder.verdict.mismatch.messages import message_mismatches
from rankscope_flight_recorder.verdict.mismatch.splits import first_split_mismatch
from rankscope_flight_recorder.verdict.standing.causes import OWN_FAILURES, is_mute
from rankscope_flight_recorder.verdict.standing.positions import Positions


def find_disagreements(
    positions: Positions, causes: Mapping[int, Cause]
) -> tuple[list[Disagreement], dict[int, Disagreement]]:
    """Those that are causes, and for each rank that is past one, which."""
    run = positions.run
    past: dict[int, Disagreement] = {}
    if divergences := root_divergences(run):
        for divergence in reversed(divergences):
            members = set(run.groups[divergence.group].members) - divergence.row_of.keys()
            for rank in run:
                # gloo aborts whichever rank notices a mismatch, and wrong data soon raises.
                is_aborted = rank.number in members and rank.ending.has_failed and is_mute(rank)
                if is_aborted or divergence.still_holds(rank):
                    past[rank.number] = divergence
        return [*divergences], past
    if complaint := find_complaint(run):
        return [complaint], dict.fromkeys(run.ranks, complaint)
    if creation := creation_mismatch(positions):
        waiting = [number for number, position in positions.items() if position.waits]
        past = {number: creation for number in waiting if causes[number] not in OWN_FAILURES}
        return [creation], past
    return [], past


def first_divergence(run: Run, lined: LinedUp) -> Divergence | None:
    if len(lined.ranks) < 2:
        return None
    if lined.is_unanimous(("op", "call", "peer", "stack")):
        return first_split_mismatch(run, lined)
    checks = (first_argument_mismatch, first_split_mismatch, first_call_site_mismatch)
    divergences = (divergence for check in checks if (divergence := check(run, lined)))
    return min(divergences, key=lambda divergence: divergence.seq, default=None)


def root_divergences(run: Run) -> list[Divergence]:
    """Oldest first. Once a rank is out of step, what it does in other groups proves nothing."""
    return run.once(_root_divergences)


def _root_divergences(run: Run) -> list[Divergence]:
    firsts = (first_divergence(run, lined) for lined in line_up(run).values())
    divergences = [*filter(None, firsts), *message_mismatches(run)]
    divergences.sort(key=lambda divergence: (_time(run, divergence), divergence.seq))
    roots: list[Divergence] = []
    out_of_step: set[int] = set()
    for divergence in divergences:
        if out_of_step.isdisjoint(divergence.row_of):
            roots.append(divergence)
        out_of_step.update(divergence.blame.blamed)
    return roots


def _time(run: Run, divergence: Divergence) -> int:
    clocks = alignment(run)
    return min(
        int(clocks[number].to_common(divergence.row(run, number)["issued"]))
        for number in divergence.blame.blamed
    )
