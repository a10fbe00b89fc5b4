"""Drift for which every replica is equally at fault."""

import re
from collections.abc import Sequence

from rankscope.core.model.finding import Finding, Kind, locate, ranks_of
from rankscope.core.model.frames import Stack
from rankscope.core.model.run import Run
from rankscope.core.quoting import quote_stack
from rankscope.core.text import columns, name_ranks
from rankscope_sanitizer.drift.analysis.blame import Judge, gradients_differ
from rankscope_sanitizer.drift.analysis.divergence import Divergence, Side
from rankscope_sanitizer.drift.analysis.replicas import changed_in_step
from rankscope_sanitizer.drift.records import Target, UnreducedBackward

_ONE_NUMBER = re.compile(r"\w+\[1?\]")

Line = tuple[str, dict[int, Stack]]
"""A label, and each rank's stack."""


def was_kept_equal(divergence: Divergence) -> bool:
    """A buffer that went through changes on all ranks alike is no statistic of each one's own.

    A single number may be: it counts samples or tokens, which are equal for a while by chance.
    """
    side = divergence.sides[0]
    if side.before is None or _ONE_NUMBER.fullmatch(divergence.tensor.signature):
        return False
    # DDP's broadcast in the next forward pass would still have made them equal again.
    has_lasted = divergence.is_lasting and side.after < len(side.copy.history.checks) - 1
    return has_lasted and changed_in_step(side.copy, side.before)


def shared_fault(
    run: Run, divergence: Divergence, judge: Judge, has_own_line: bool
) -> Finding | None:
    """`has_own_line`: one of the ranks wrote to the tensor on a line that another did not run."""
    first, second = (camp[0] for camp in divergence.camps[:2])
    if first.before is None or has_own_line:
        return None
    name, ranks = divergence.tensor.name, name_ranks(side.copy.rank for side in divergence.sides)
    if divergence.tensor.is_buffer:
        if not (lines := _new_lines(divergence, judge)):
            return None
        summary = f"The buffer {name} was kept equal on {ranks}, and then each wrote its own values"
        advice = "Compute those values from all-reduced data, or broadcast the buffer after it."
        return _finding(run, divergence, summary, lines, advice)
    backward = {side.copy.rank: _unreduced_backward(run, side) for side in divergence.sides}
    if not all(backward.values()) or not gradients_differ(first, second):
        return None
    summary = f"DDP does not synchronise {name}, so each of {ranks} trains its own copy"
    advice = (
        "Call the DDP wrapper itself, and not model.module or one of its methods.\n"
        "Run the last backward pass of each step outside no_sync()."
    )
    return _finding(run, divergence, summary, [("backward without all_reduce", backward)], advice)


def _unreduced_backward(run: Run, side: Side) -> Stack:
    notes = side.copy.history.rank.notes_of(UnreducedBackward)
    earlier = [note for note in notes if note.step <= side.steps[1]]
    return run.stacks[earlier[-1].stack] if earlier else ()


def _new_lines(divergence: Divergence, judge: Judge) -> list[Line]:
    """Those that all replicas began to run on the tensor just then."""
    activities = {side.copy.rank: judge.activities(side) for side in divergence.sides}
    lines = []
    for line, activity in next(iter(activities.values())).items():
        is_new = activity.target is Target.TENSOR and activity.calls and not activity.ran_before
        if is_new and all(line in of_rank for of_rank in activities.values()):
            stacks = {rank: of_rank[line].stack for rank, of_rank in activities.items()}
            lines.append((f"{activity.operator} on it", stacks))
    return lines


def _finding(
    run: Run, divergence: Divergence, summary: str, lines: Sequence[Line], advice: str
) -> Finding:
    rank = divergence.sides[0].copy.history.rank
    table = columns((label, *quote_stack(stacks[rank.number], rank)) for label, stacks in lines)
    return Finding(
        Kind.DRIFT,
        summary,
        divergence.step,
        ranks_of(side.copy.rank for side in divergence.sides),
        locations=locate(*(stacks for _, stacks in lines)),
        evidence=(*table, ""),
        advice=advice,
    )
