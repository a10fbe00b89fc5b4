"""`diff --values`: the first step, rank, operator and line at which two runs part."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from rankscope.core.errors import RankscopeError
from rankscope.core.model.finding import Finding, Kind
from rankscope.core.model.run import Run
from rankscope.core.text import capitalized, counted, name_ranks
from rankscope_sanitizer.hashes.analysis import operators, steps
from rankscope_sanitizer.hashes.analysis.sides import Side
from rankscope_sanitizer.hashes.analysis.steps import RankPair
from rankscope_sanitizer.hashes.analysis.trace import ROWS, Trace
from rankscope_sanitizer.training.analysis.history import History, histories
from rankscope_sanitizer.training.analysis.resumes import saved_at


class IncomparableError(RankscopeError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"the two runs cannot be compared: {reason}")


class Comparison(NamedTuple):
    findings: list[Finding]
    """A divergence, if there is one, and then what could not be compared."""
    scope: str
    """What was compared: `16 steps on ranks 0-1, with every operator in 4 of them`"""


def compare_values(first: Run, second: Run) -> Comparison:
    """Raises IncomparableError."""
    _check_recorded(first, second)
    before, after = first.once(histories), second.once(histories)
    offset = _resume_offset(before, after)
    ranks = sorted(first.ranks.keys() & second.ranks.keys())
    pairs = {
        rank: RankPair(before[rank], after[rank], offset)
        for rank in ranks
        if rank in before and rank in after
    }
    pairs = {rank: pair for rank, pair in pairs.items() if len(pair.steps)}
    sides = {
        rank: Side(Trace(second, second.ranks[rank], offset), Trace(first, first.ranks[rank]), True)
        for rank in ranks
        if first.ranks[rank].has(ROWS) and second.ranks[rank].has(ROWS)
    }
    hashed = operators.common_steps(sides)
    measured = {int(step) for pair in pairs.values() for step in pair.steps}
    if not measured and (not hashed or (before and after)):
        raise IncomparableError(
            f"they have no step in common on any rank ({_extent(before)} against {_extent(after)})"
        )
    if pairs and not sides:
        _check_same_model(next(iter(pairs.values())))
    world_size = max(first.world_size or 0, second.world_size or 0)
    step = steps.first_differing_step(pairs)
    finding = operators.first_divergence(sides, step, len(sides) >= world_size)
    if finding:
        blamed = (*finding.culprits, *finding.suspects)[0]
        more = steps.value_evidence(pairs[blamed], finding.step or 0) if blamed in pairs else ()
        finding = dataclasses.replace(finding, evidence=(*finding.evidence, *more))
    elif step is not None:
        finding = steps.step_divergence(pairs, step, len(pairs) >= world_size)
    scope = f"{counted(len(measured) or len(hashed), 'step')} on {name_ranks(pairs or sides)}"
    if hashed:
        count = len(measured.intersection(hashed)) or len(hashed)
        scope += f", with every operator in {count:,} of them"
    gaps = [
        Finding(Kind.GAP, capitalized(text))
        for text in _gaps(first, second, {*pairs, *sides}, offset)
    ]
    return Comparison([finding, *gaps] if finding else gaps, scope)


def _check_recorded(first: Run, second: Run) -> None:
    for name, run in (("first", first), ("second", second)):
        if not run.once(histories) and not any(rank.has(ROWS) for rank in run):
            raise IncomparableError(
                f"the {name} holds the values of no step. Record both with --sanitize"
                " training or --sanitize hashes"
            )
    if first.world_size and second.world_size and first.world_size != second.world_size:
        raise IncomparableError(
            f"the first has {counted(first.world_size, 'rank')} and the second"
            f" {second.world_size}, so their batches and sums differ"
        )


def _check_same_model(pair: RankPair) -> None:
    first, second = (
        [
            (parameter.name, parameter.dtype, parameter.elements)
            for parameter in history.parameters()
        ]
        for history in pair.histories
    )
    if (
        first
        and second
        and sorted(rest for _, *rest in first) != sorted(rest for _, *rest in second)
    ):
        name, dtype, elements = min(set(first) ^ set(second))
        raise IncomparableError(
            f"they train different models (only one has {name} with {elements:,} {dtype} values)"
        )


def _resume_offset(first: dict[int, History], second: dict[int, History]) -> int:
    """A resumed run may count its steps from 0 again. It is lined up by its first weights."""
    for rank in sorted(first.keys() & second.keys())[:1]:
        for sign, whole, resumed in (
            (1, first[rank], second[rank]),
            (-1, second[rank], first[rank]),
        ):
            if (position := saved_at(whole, resumed)) is not None:
                return sign * int(whole.steps["step"][position] + 1 - resumed.steps["step"][0])
    return 0


def _extent(by_rank: dict[int, History]) -> str:
    if not by_rank:
        return "no step"
    numbers = next(iter(by_rank.values())).steps["step"]
    return f"steps {numbers[0]}-{numbers[-1]} of {name_ranks(by_rank)}"


def _gaps(first: Run, second: Run, compared: set[int], offset: int) -> Iterator[str]:
    if left_out := {*first.world, *second.world} - compared:
        yield f"{name_ranks(left_out)}: not compared, since one run has no values of them"
    if offset:
        whole, resumed = ("first", "second") if offset > 0 else ("second", "first")
        yield (
            f"the {resumed} run resumes {counted(abs(offset), 'step')} into the {whole}."
            " Steps are numbered as in the first"
        )
    ends = [
        max(
            (int(history.steps["step"][-1]) for history in run.once(histories).values()),
            default=None,
        )
        for run in (first, second)
    ]
    if ends[0] is not None and ends[1] is not None and ends[0] != ends[1] + offset:
        yield f"the first run ends at step {ends[0]}, and the second at step {ends[1] + offset}"
    yield from dict.fromkeys(gap.text for run in (first, second) for gap in run.gaps)
