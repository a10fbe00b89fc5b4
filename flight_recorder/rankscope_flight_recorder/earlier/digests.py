"""Finds where the ranks' sums of collectives begin to differ, and which calls did it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from rankscope.core.model.columns import rows_by_key
from rankscope.core.model.finding import Finding, Kind, known_step, locate
from rankscope.core.model.lasting import DIGESTS, FIRST_CALLS
from rankscope.core.model.run import Run
from rankscope.core.model.tables import Rows
from rankscope.core.model.vote import Vote
from rankscope.core.text import capitalized, name_ranks
from rankscope_flight_recorder.verdict.blame import vote_in_group

_MODULUS = 1 << 64
_SUMS = ("sum", "weighted")
_ADVICE = "Make every rank of the group issue the same collectives, with the same arguments."


class _Sums(NamedTuple):
    sum: int
    weighted: int
    step: int
    is_itemized: bool


class _Difference(NamedTuple):
    """Between a rank of the minority and one of the largest side."""

    seq: int
    odd_call: Any
    usual_call: Any
    """Rows of FIRST_CALLS. One of them may be None."""


_History = dict[tuple[int, int], _Sums]
"""By sequence number and coverage."""


def digest_mismatches(run: Run) -> Iterator[Finding]:
    for group in sorted(_groups_that_differ(run)):
        history_of: dict[int, _History] = {}
        for number in run.ranks.keys() & run.groups[group].members:
            rows = run.ranks[number].table(DIGESTS, keep=False)
            for seq, coverage, total, weighted, _, *rest in rows[rows["group"] == group].tolist():
                history_of.setdefault(number, {})[seq, coverage] = _Sums(total, weighted, *rest)
        if history_of and (finding := _compare(run, group, history_of)):
            yield finding


def _groups_that_differ(run: Run) -> set[int]:
    """The quick pass, which is all that a healthy job needs."""
    first_seen: dict[int, Rows] = {}
    differing = set()
    for rank in run:
        rows = rank.table(DIGESTS, keep=False)
        for group, positions in rows_by_key(rows["group"]):
            digests = rows[positions]
            reference = first_seen.setdefault(group, digests)
            _, here, there = np.intersect1d(
                digests["coverage"], reference["coverage"], return_indices=True
            )
            if any((digests[name][here] != reference[name][there]).any() for name in _SUMS):
                differing.add(group)
    return {group for group in differing if run.groups[group].comparable_from == 0}


def _compare(run: Run, group: int, history_of: dict[int, _History]) -> Finding | None:
    agreed_until = 0
    for point in sorted(set.intersection(*map(set, history_of.values()))):
        sums = {rank: history[point] for rank, history in history_of.items()}
        values = {rank: (side.sum, side.weighted) for rank, side in sums.items()}
        sides = vote_in_group(run, group, point[0], values)
        if len(sides.sides) > 1:
            return _explain(run, group, range(agreed_until + 1, point[0] + 1), sides, sums)
        agreed_until = point[0]
    return None


def _explain(
    run: Run, group: int, stretch: range, sides: Vote, sums: dict[int, _Sums]
) -> Finding | None:
    usual, odd = sides.sides[:2]
    calls = {rank: _first_calls(run, rank, group) for rank in (odd[0], usual[0])}
    difference = _single_difference(
        calls[odd[0]], calls[usual[0]], sums[odd[0]], sums[usual[0]], stretch
    )
    if not difference and all(sums[rank].is_itemized for rank in calls):
        difference = _first_new_call(calls[odd[0]], calls[usual[0]], stretch)
    seq = difference.seq if difference else stretch.start
    if all(_still_holds(run, rank, group, seq) for rank in sums):
        return None  # the verdict has judged the collectives themselves
    step = sums[odd[0]].step
    place = f"one of collectives {stretch.start}-{stretch.stop - 1}, at this step or before"
    summary = f"{name_ranks(sides.minority)} made a different call than {name_ranks(usual)}"
    stacks = []
    if difference:
        place = f"collective {seq}"
        texts = []
        for ranks, call in ((odd, difference.odd_call), (usual, difference.usual_call)):
            texts.append("something else" if call is None else run.strings[call["text"]])
            if call is not None and call["seq"] == seq:
                step = call["step"]
                stacks.append({ranks[0]: run.stacks[call["stack"]]})
        summary = f"{name_ranks(odd)} called {texts[0]} where {name_ranks(usual)} called {texts[1]}"
    return Finding(
        Kind.MISMATCH,
        capitalized(summary),
        known_step(step),
        sides.culprits,
        sides.suspects,
        usual if sides.culprits else (),
        locate(*stacks),
        (
            f"group {run.groups[group].label}, {place}",
            "The job went on, so its results may be wrong from there on.",
        ),
        _ADVICE,
    )


def _first_calls(run: Run, rank: int, group: int) -> dict[int, Any]:
    rows = run.ranks[rank].table(FIRST_CALLS)
    return {int(row["signature"]): row for row in rows[rows["group"] == group]}


def _single_difference(
    odd_calls: dict[int, Any], usual_calls: dict[int, Any], odd: _Sums, usual: _Sums, stretch: range
) -> _Difference | None:
    """One odd call moves the sum by some amount, and the weighted sum by `seq` times that."""
    moved = (odd.sum - usual.sum) % _MODULUS
    weighted = (odd.weighted - usual.weighted) % _MODULUS
    if not moved:
        return None
    twos = moved & -moved  # only an odd number has an inverse
    seq = weighted // twos * pow(moved // twos, -1, _MODULUS) % (_MODULUS // twos)
    if seq in stretch:
        for signature, call in odd_calls.items():
            if (replaced := (signature - moved) % _MODULUS) in usual_calls:
                return _Difference(seq, call, usual_calls[replaced])
    return None


def _first_new_call(
    odd_calls: dict[int, Any], usual_calls: dict[int, Any], stretch: range
) -> _Difference | None:
    """Ranks that agree first see each signature at the same collective."""
    odd_at, usual_at = (
        {int(call["seq"]): call for call in calls.values()} for calls in (odd_calls, usual_calls)
    )
    for seq in sorted(seq for seq in odd_at.keys() | usual_at.keys() if seq in stretch):
        odd, usual = odd_at.get(seq), usual_at.get(seq)
        if odd is None or usual is None or odd["signature"] != usual["signature"]:
            return _Difference(seq, odd, usual)
    return None


def _still_holds(run: Run, rank: int, group: int, seq: int) -> bool:
    outline = run.ranks[rank].outline
    return seq in outline.column("seq", outline.where(outline.kinds["group"] == group))
