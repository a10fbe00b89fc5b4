"""Errors that say that the ranks' calls or models differ, raised by whichever rank noticed."""

from dataclasses import dataclass, field

from rankscope.core.model.causes import Detail, ParameterCounts, Symptom
from rankscope.core.model.lookalikes import with_lookalikes
from rankscope.core.model.process import Ending
from rankscope.core.model.run import Rank, Run
from rankscope.core.model.vote import vote
from rankscope_flight_recorder.verdict.blame import Blame
from rankscope_flight_recorder.verdict.mismatch.divergence import Disagreement

_ABOUT_CALLS = (Symptom.SIZES_DIFFER, Symptom.CALLS_DIFFER)


@dataclass(frozen=True, eq=False)
class Complaint(Disagreement):
    about: Detail
    noticers: list[Rank]
    ending: Ending
    parameter_counts: dict[int, int] = field(default_factory=dict)


def find_complaint(run: Run) -> Complaint | None:
    return _about_counts(run) or _about_shapes(run) or _about_calls(run)


def _about_calls(run: Run) -> Complaint | None:
    """For evidence that does not hold the calls themselves, and so cannot say who is wrong."""
    noticers = [rank for rank in run if rank.ending.detail in _ABOUT_CALLS]
    for ending in (*(rank.ending for rank in noticers), *run.unplaced_endings):
        if ending.detail is not None and ending.detail in _ABOUT_CALLS:
            return Complaint(Blame(), ending.detail, noticers, ending)
    return None


def _about_counts(run: Run) -> Complaint | None:
    said = {
        rank: rank.ending.detail for rank in run if isinstance(rank.ending.detail, ParameterCounts)
    }
    if not said:
        return None
    count_of: dict[int, int] = {}
    for rank, counts in said.items():
        count_of[rank.number] = counts.count
        if counts.rank == rank.number and counts.other_rank < _size(run):
            before = dict.fromkeys(range(counts.other_rank), counts.count)
            count_of = before | {counts.other_rank: counts.other_count} | count_of
    outcome = vote(count_of, _size(run) - len(count_of))
    is_proven = bool(outcome.culprits)
    blame = Blame.on(outcome.culprits or count_of, is_proven=is_proven)
    first = min(said, key=lambda rank: rank.number not in blame.blamed)
    return Complaint(blame, said[first], list(said), first.ending, count_of)


def _about_shapes(run: Run) -> Complaint | None:
    """Each rank compares its parameters with rank 0's: if all complain, that is the odd one."""
    noticers = [rank for rank in run if rank.ending.detail is Symptom.PARAMETER_SHAPE_DIFFERS]
    if not noticers:
        return None
    differing = with_lookalikes((rank.number for rank in noticers), run.lookalikes.in_place)
    outcome = vote({number: number in differing for number in range(_size(run))})
    # A rank that has not complained may only have been stopped first.
    is_proven = outcome.culprits == (0,) or differing == set(outcome.culprits)
    blame = Blame.on(outcome.culprits if is_proven else {0, *differing}, is_proven=is_proven)
    return Complaint(blame, Symptom.PARAMETER_SHAPE_DIFFERS, noticers, noticers[0].ending)


def _size(run: Run) -> int:
    return run.world_size or max(run.ranks) + 1
