"""An all_to_all may be as uneven as it likes, but what one rank sends, the other must expect."""

import numpy as np

from rankscope.core.model.collectives import Op, TensorSpec
from rankscope.core.model.process import Capability
from rankscope.core.model.run import Run
from rankscope.core.timing.matching import ABSENT, LinedUp
from rankscope_flight_recorder.verdict.blame import Blame, break_tie
from rankscope_flight_recorder.verdict.mismatch.divergence import Aspect, Divergence, WrongSplit

# Wrong splits end a job at once, and checking one call costs the square of the group's size.
_LAST_CALLS_CHECKED = 8


def first_split_mismatch(run: Run, lined: LinedUp) -> Divergence | None:
    members = run.groups[lined.group].members
    # Other tools record no splits, and there a call without any would look like an even one.
    if len(lined.ranks) != len(members) or not all(
        Capability.SPLITS in rank.capabilities for rank in lined.ranks
    ):
        return None
    outline = lined.ranks[0].outline
    if Op.ALL_TO_ALL not in outline.kinds["op"]:
        return None
    complete = np.flatnonzero((lined.rows != ABSENT).all(0))
    is_all_to_all = outline.column("op", lined.rows[0, complete]) == Op.ALL_TO_ALL
    numbers = [rank.number for rank in lined.ranks]
    for position in complete[is_all_to_all][-_LAST_CALLS_CHECKED:].tolist():
        call_of = dict(zip(numbers, lined.column("call", np.array([position]))[:, 0], strict=True))
        calls = [run.calls[call_of[member]] for member in members if member in call_of]
        sent = [_pieces(call.inputs, call.input_splits, len(members)) for call in calls]
        expected = [_pieces(call.outputs, call.output_splits, len(members)) for call in calls]
        if len(calls) == len(members) and all(sent) and all(expected):
            wrong = np.argwhere(np.array(sent, float) != np.array(expected, float).T).tolist()
            if wrong:
                source, target = wrong[0]
                split = WrongSplit(
                    members[source], members[target], sent[source][target], expected[target][source]
                )
                pairs = [{members[sender], members[receiver]} for sender, receiver in wrong]
                return _divergence(run, lined, position, pairs, split)
    return None


def _pieces(tensors: tuple[TensorSpec, ...], splits: tuple[int, ...], count: int) -> list[int]:
    """Elements for each member, or nothing if that cannot be told."""
    if len(tensors) == count and not splits:
        return [tensor.elements for tensor in tensors]
    if len(tensors) != 1 or len(splits) not in (0, count):
        return []
    per_row = TensorSpec("", tensors[0].shape[1:]).elements
    return [rows * per_row for rows in splits] or [tensors[0].elements // count] * count


def _divergence(
    run: Run, lined: LinedUp, position: int, pairs: list[set[int]], split: WrongSplit
) -> Divergence:
    row_of = dict(
        zip((rank.number for rank in lined.ranks), lined.rows[:, position].tolist(), strict=True)
    )
    in_all, in_any = set.intersection(*pairs), set.union(*pairs)
    if len(in_all) == 1:
        blame = Blame.on(in_all, is_proven=True)
    else:
        blame = break_tie(run, {number: row_of[number] for number in in_any})
    seq = int(lined.seqs[position])
    return Divergence(blame, lined.group, seq, Aspect.SPLITS, row_of, position, split)
