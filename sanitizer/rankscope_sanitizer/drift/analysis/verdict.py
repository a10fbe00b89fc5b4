"""One finding for each cause of drift, however many tensors it then spread to."""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rankscope.core.model.finding import Finding, Kind, locate, ranks_of
from rankscope.core.model.run import Run
from rankscope.core.quoting import quote_stack
from rankscope.core.text import columns, counted, name_ranks
from rankscope_sanitizer.drift.analysis.blame import (
    Activity,
    Blame,
    Difference,
    Judge,
    gradients_differ,
    unequal_settings,
)
from rankscope_sanitizer.drift.analysis.divergence import Divergence, Side, divergences
from rankscope_sanitizer.drift.analysis.history import Copy, TensorKey, copies_by_tensor
from rankscope_sanitizer.drift.analysis.replicas import Replicas
from rankscope_sanitizer.drift.analysis.shared_faults import shared_fault, was_kept_equal
from rankscope_sanitizer.drift.records import Target
from rankscope_sanitizer.tap.reading import line_of

_MOST_LINES, _MOST_EPISODES = 2, 16
_COUNTER = re.compile(r"(u?int\d+|bool)\[1?\]")
_WROTE_TO = {
    Target.TENSOR: "on it",
    Target.GRADIENT: "on its gradient",
    Target.OPTIMIZER: "in its optimizer",
    Target.OTHER: "on another tensor",
}


class Drift(NamedTuple):
    divergence: Divergence
    blame: Blame

    @property
    def culprits(self) -> set[int]:
        return {side.copy.rank for side in self.blame.odd}

    @property
    def writer(self) -> Difference | None:
        """A line that wrote to the tensor itself on one side alone."""
        best = [lines[0] for lines in self.blame.lines.values() if lines]
        direct = (one for one in best if one.activity.target is Target.TENSOR)
        return next((one for one in direct if one.calls[0] and not one.calls[1]), None)


def drift_findings(run: Run) -> list[Finding]:
    replicas, judge = Replicas(), Judge(run)
    drifts = [
        drift
        for tensor, copies in copies_by_tensor(run).items()
        for members in replicas.among(copies, tensor.is_buffer)
        for drift in _drifts(tensor, members, replicas, judge)
    ]
    drifts.sort(key=lambda one: (one.divergence.step, not one.culprits, not one.writer))
    causes: list[list[Drift]] = []
    for drift in drifts:
        convicted = {rank for cause in causes for one in cause for rank in one.culprits}
        cause = next((one for one in causes if _has_same_cause(one[0], drift)), None)
        if not causes or (not cause and drift.writer and drift.culprits - convicted):
            causes.append([drift])
        elif cause:
            cause.append(drift)
        else:
            # Without a line of its own, it is taken to follow from the first.
            causes[0].append(drift._replace(blame=Blame([], [], {})))
    return [_finding(run, cause, judge) for cause in causes]


def _drifts(
    tensor: TensorKey, members: list[Copy], replicas: Replicas, judge: Judge
) -> Iterator[Drift]:
    while len(members) > 1:
        found = list(
            divergences(tensor, members, replicas.align(tuple(one.history for one in members)))
        )
        candidates = found[:_MOST_EPISODES] + found[_MOST_EPISODES:][-1:]
        judged = (Drift(divergence, judge.blame(divergence)) for divergence in candidates)
        drift = next((one for one in judged if _is_fault(one, judge)), None)
        if drift:
            yield drift
        if not drift or not drift.culprits:
            return
        members = [member for member in members if member.rank not in drift.culprits]


def _is_fault(drift: Drift, judge: Judge) -> bool:
    divergence, writer = drift.divergence, drift.writer
    if divergence.tensor.is_buffer:
        return was_kept_equal(divergence) or not _is_statistic(drift, judge)
    # Local SGD lets all replicas part, and averages them now and then.
    largest, second, *_ = divergence.camps
    if len(largest) > len(second) and not gradients_differ(second[0], largest[0]):
        return True
    return divergence.is_lasting or bool(
        drift.culprits and writer and not writer.activity.is_optimizer_step
    )


def _is_statistic(drift: Drift, judge: Judge) -> bool:
    """A buffer is each rank's own, unless one line alone set it apart from equal copies."""
    divergence, blame = drift
    is_counter = _COUNTER.fullmatch(divergence.tensor.signature)
    if is_counter or not blame.odd or blame.odd[0].before is None:
        return True
    best = next(iter(blame.lines[blame.odd[0].copy.rank]), None)
    if not best or best.activity.target is not Target.TENSOR or all(best.calls):
        return True
    if best.calls[0]:
        return judge.ever_ran(blame.reference[0], best.activity)
    return not best.activity.ran_before


def _has_same_cause(first: Drift, later: Drift) -> bool:
    if first.writer and later.writer:
        return line_of(first.writer.activity.stack) == line_of(later.writer.activity.stack)
    return first.divergence.step == later.divergence.step and not (first.writer or later.writer)


def _finding(run: Run, cause: Sequence[Drift], judge: Judge) -> Finding:
    divergence, blame = cause[0]
    culprits = ranks_of(rank for drift in cause for rank in drift.culprits)
    everyone = ranks_of(side.copy.rank for side in divergence.sides)
    name, peers = divergence.tensor.name, name_ranks(side.copy.rank for side in blame.reference)
    summary = (
        f"{name} on {name_ranks(culprits)} differs from its replicas on {peers}"
        if culprits
        else f"The replicas of {name} on {name_ranks(everyone)} differ"
    )
    sides = [
        {
            rank: lines[at].activity.stack
            for one in cause[::-1]
            for rank, lines in one.blame.lines.items()
            if lines[at:]
        }
        for at in range(_MOST_LINES)
    ]
    odd = (blame.odd or divergence.camps[1])[0]
    if not culprits and (
        shared := shared_fault(run, divergence, judge, _has_own_line(cause[0], odd))
    ):
        return dataclasses.replace(shared, evidence=(*shared.evidence, *_history(cause, odd)))
    # With no line of its own, there is still the optimizer's step, or the line that made it.
    usual = [one for one in judge.activities(odd).values() if one.target is Target.TENSOR]
    last = max(usual, key=lambda one: (one.calls > 0, one.is_optimizer_step), default=None)
    fallback = {odd.copy.rank: last.stack} if last and not cause[0].writer else {}
    common = _common_lines(cause[0], odd, judge)
    sides[:0] = [{odd.copy.rank: one.stack} for one in common]
    return Finding(
        Kind.DRIFT,
        summary,
        _first_step(cause[0], odd),
        culprits,
        () if culprits else blame.suspects or everyone,
        ranks_of(set(everyone) - set(culprits)) if culprits else (),
        locations=tuple(dict.fromkeys(locate(*sides, fallback))),
        evidence=tuple(_evidence(cause, odd, common)),
        advice=_advice(cause[0], odd, common),
    )


def _common_lines(drift: Drift, odd: Side, judge: Judge) -> list[Activity]:
    """Unless a line of one side explains it, one that both ran was given other values."""
    if _has_own_line(drift, odd):
        return []
    return judge.common_lines(odd, drift.blame.reference[0])[:_MOST_LINES]


def _has_own_line(drift: Drift, odd: Side) -> bool:
    lines = drift.blame.lines[odd.copy.rank]
    return bool(lines) and lines[0].activity.target is not Target.OTHER


def _first_step(drift: Drift, odd: Side) -> int:
    """Of old checks only a few are kept, but a line's first run is known to the step."""
    equal, unequal = odd.steps
    began = drift.writer.activity.first_step if drift.writer else unequal
    return began if equal < began < unequal else drift.divergence.step


def _evidence(cause: Sequence[Drift], odd: Side, common: Sequence[Activity]) -> Iterator[str]:
    blame = cause[0].blame
    who, peers = name_ranks([odd.copy.rank]), name_ranks(one.copy.rank for one in blame.reference)
    rows = [("all replicas", one) for one in common]
    for difference in blame.lines[odd.copy.rank][:_MOST_LINES]:
        mine, theirs = difference.calls
        ran = (
            f"only {who if mine else peers}"
            if not (mine and theirs)
            else f"{who} {'more' if mine > theirs else 'less'} often"
        )
        rows.append((ran, difference.activity))
    rank = odd.copy.history.rank
    yield from columns(
        (ran, f"{one.operator} {_WROTE_TO[one.target]}", *quote_stack(one.stack, rank))
        for ran, one in rows
    )
    yield from [""] if rows else []
    yield from _history(cause, odd)


def _history(cause: Sequence[Drift], odd: Side) -> Iterator[str]:
    divergence, blame = cause[0]
    other = blame.reference[0]
    who, peers = name_ranks([odd.copy.rank]), name_ranks(side.copy.rank for side in blame.reference)
    equal, unequal = other.steps
    state = f"were equal before step {equal}, and differed" if equal >= 0 else "already differed"
    yield f"The copies of {divergence.tensor.signature} {state} before step {unequal}."
    if not cause[0].writer and not divergence.tensor.is_buffer:
        yield from _differences_in_update(odd, other, who, peers)
    if others := {one.divergence.tensor for one in cause} - {divergence.tensor}:
        yield f"{counted(len(others), 'other tensor')} drifted too."


def _differences_in_update(odd: Side, other: Side, who: str, peers: str) -> Iterator[str]:
    if odd.before is None or other.before is None:
        return
    if gradients_differ(odd, other):
        yield "Their gradients differed too."
    made = [after - before for before, after in (odd.checks, other.checks)]
    if made[0] != made[1]:
        yield f"In that time {who} took {counted(made[0], 'optimizer step')} and {peers} {made[1]}."
    for name, (mine, theirs) in unequal_settings(odd, other).items():
        yield f"The {name} was {mine:.6g} on {who} and {theirs:.6g} on {peers}."


def _advice(drift: Drift, odd: Side, common: Sequence[Activity]) -> str:
    if _has_own_line(drift, odd):
        return "Run that line on every replica or on none, or broadcast the result after it."
    if odd.before is None:
        return "Give every rank the same seed or checkpoint, or broadcast the weights at the start."
    if gradients_differ(odd, drift.blame.reference[0]):
        return "Have this gradient all-reduced before each step, and leave it alone after that."
    if common:
        return "Give that line the same inputs on every replica: no local loss, batch or seed."
    return "Give the optimizer the same settings and state on every replica."
