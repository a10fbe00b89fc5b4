"""Every group's first divergence, and which of those are causes and not consequences."""

from rankscope.core.model.run import Run
from rankscope.core.timing.alignment import alignment
from rankscope.core.timing.matching import LinedUp, line_up
from rankscope_flight_recorder.verdict.mismatch.arguments import first_argument_mismatch
from rankscope_flight_recorder.verdict.mismatch.call_sites import first_call_site_mismatch
from rankscope_flight_recorder.verdict.mismatch.divergence import Divergence
from rankscope_flight_recorder.verdict.mismatch.messages import message_mismatches
from rankscope_flight_recorder.verdict.mismatch.splits import first_split_mismatch


def first_divergence(run: Run, lined: LinedUp) -> Divergence | None:
    if len(lined.ranks) < 2:
        return None
    checks = (first_argument_mismatch, first_split_mismatch, first_call_site_mismatch)
    found = (divergence for check in checks if (divergence := check(run, lined)))
    return min(found, key=lambda one: one.seq, default=None)


def root_divergences(run: Run) -> list[Divergence]:
    """Oldest first. Once a rank is out of step, what it does in other groups proves nothing."""
    found = [one for lined in line_up(run).values() if (one := first_divergence(run, lined))]
    found += message_mismatches(run)
    roots: list[Divergence] = []
    out_of_step: set[int] = set()
    for divergence in sorted(found, key=lambda one: (_time(run, one), one.seq)):
        if out_of_step.isdisjoint(divergence.row_of):
            roots.append(divergence)
        out_of_step.update(divergence.blamed)
    return roots


def _time(run: Run, divergence: Divergence) -> int:
    clocks = alignment(run)
    return min(
        int(clocks[number].to_common(divergence.row(run, number)["issued"]))
        for number in divergence.blamed
    )
