"""The first collective of a group whose operation or arguments differ between ranks."""

from collections.abc import Hashable, Iterator

import numpy as np

from rankscope.core.model.collectives import Op
from rankscope.core.model.run import Run
from rankscope.core.model.tables import Rows
from rankscope.core.timing.matching import ABSENT, LinedUp
from rankscope_flight_recorder.verdict.blame import judge
from rankscope_flight_recorder.verdict.mismatch.divergence import Aspect, Divergence
from rankscope_flight_recorder.verdict.mismatch.signatures import COMPARED, ROOTED, signature


def first_argument_mismatch(run: Run, lined: LinedUp) -> Divergence | None:
    signatures: dict[tuple[int, int], tuple[Hashable, ...]] = {}

    def signature_of(op: int, call: int) -> tuple[Hashable, ...]:
        if (op, call) not in signatures:
            signatures[op, call] = signature(Op(op), run.calls[call])
        return signatures[op, call]

    for position, column in _differing_columns(lined):
        values = [
            (*signature_of(op, call), peer if op in ROOTED and peer >= 0 else None)
            for op, call, peer in column.values()
        ]
        for aspect, row in zip((*COMPARED, Aspect.ROOT), zip(*values, strict=True), strict=True):
            if len(set(row) - {None}) > 1:
                known = {
                    rank: value
                    for rank, value in zip(column, row, strict=True)
                    if value is not None
                }
                return divergence_at(run, lined, position, aspect, known)
    return None


def divergence_at(
    run: Run, lined: LinedUp, position: int, aspect: Aspect, value_of: dict[int, Hashable]
) -> Divergence:
    row_of = {
        rank.number: row
        for rank, row in zip(lined.ranks, lined.rows[:, position].tolist(), strict=True)
        if row != ABSENT
    }
    seq = int(lined.seqs[position])
    blame = judge(run, value_of, row_of, lined.group, seq)
    agreed = int(((lined.rows[:, :position] != ABSENT).sum(0) > 1).sum())
    return Divergence(blame, lined.group, seq, aspect, row_of, agreed)


def differs(values: Rows) -> Rows:
    """For each column, whether its known (not negative) values are not all the same."""
    highest = values.max(0)
    result: Rows = ((values != highest) & (values >= 0)).any(0)
    return result


def _differing_columns(lined: LinedUp) -> Iterator[tuple[int, dict[int, tuple[int, int, int]]]]:
    """Each distinct pattern of differences once: a gather's root differs in every step."""
    ops, calls, peers = (lined.column(name) for name in ("op", "call", "peer"))
    numbers = [rank.number for rank in lined.ranks]
    seen = set()
    for position in np.flatnonzero(differs(ops) | differs(calls) | differs(peers)).tolist():
        columns = [matrix[:, position] for matrix in (ops, calls, peers)]
        if (pattern := hash(b"".join(column.tobytes() for column in columns))) not in seen:
            seen.add(pattern)
            rows = zip(
                numbers, zip(*(column.tolist() for column in columns), strict=True), strict=True
            )
            yield (
                position,
                {number: (op, call, peer) for number, (op, call, peer) in rows if op >= 0},
            )
