"""The phrases that verdicts on collectives share."""

from collections.abc import Iterable, Mapping
from typing import Any

from rankscope.core.model.collectives import POINT_TO_POINT, Op, TensorSpec
from rankscope.core.model.frames import user_frame
from rankscope.core.model.run import Rank, Run
from rankscope.core.text import counted, name_ranks

MOST_ROWS = 8
SAME_CALLS = (
    "Every rank must make the same calls: give each the same number of batches, and stop together."
)


def operation(row: Any) -> str:
    """`all_reduce`, or `send to rank 2`"""
    op = Op(row["op"])
    if op not in POINT_TO_POINT:
        return op.label
    peer = f"rank {row['peer']}" if row["peer"] >= 0 else "any rank"
    peer += f" with tag {row['tag']}" if row["tag"] > 0 else ""
    return f"send to {peer}" if op is Op.SEND else f"recv from {peer}"


def the(call: str) -> str:
    """`the all_reduce`, and `the collective` for `a collective`"""
    return f"the {call.removeprefix('a ')}"


def tensors(specs: tuple[TensorSpec, ...]) -> str:
    if len(specs) > 1 and len(set(specs)) == 1:
        return f"{len(specs)} x {specs[0]}"
    return ", ".join([*map(str, specs[:3]), *(["..."] if specs[3:] else [])])


def payload(run: Run, row: Any) -> str:
    call = run.calls[row["call"]]
    return tensors((row["op"] != Op.SCATTER and call.inputs) or call.outputs)


def call_at(run: Run, rank: Rank, row: int) -> str:
    """`all_reduce in group default_pg at train.py:7 in main`"""
    call = rank.collective(row)
    frame = user_frame(run.stacks[call["stack"]])
    return f"{operation(call)} in group {run.groups[call['group']].label}" + (
        f" at {frame}" if frame else ""
    )


def fold(cells_of: Mapping[int, tuple[str, ...]]) -> list[tuple[str, ...]]:
    """Table rows in which ranks with equal cells share one, in the order of the mapping."""
    ranks_with: dict[tuple[str, ...], list[int]] = {}
    for number, cells in cells_of.items():
        ranks_with.setdefault(cells, []).append(number)
    rows = [(name_ranks(ranks), *cells) for cells, ranks in ranks_with.items()]
    if len(rows) > MOST_ROWS:
        rest = [number for ranks in list(ranks_with.values())[MOST_ROWS - 1 :] for number in ranks]
        rows[MOST_ROWS - 1 :] = [(name_ranks(rest), "...", *[""] * (len(rows[0]) - 2))]
    return rows


def verb(ranks: Iterable[int], singular: str, plural: str) -> str:
    """`rank 3 is`, or `ranks 0-2 are`"""
    numbers = set(ranks)
    return f"{name_ranks(numbers)} {singular if len(numbers) == 1 else plural}"


def ran_fewer_steps(ranks: Iterable[int], steps: int, steps_of_others: int) -> str:
    return (
        f"{name_ranks(ranks)} ran {counted(steps, 'step')}, the others are in their "
        f"{ordinal(steps_of_others + 1)}"
    )


def quoted(ranks: Iterable[Rank]) -> list[str]:
    """The log lines that say where the first few of these ranks waited."""
    return [str(rank.quotes[0]) for rank in ranks if rank.quotes][:4]


def ordinal(number: int) -> str:
    suffix = "th" if 10 < number % 100 < 14 else {1: "st", 2: "nd", 3: "rd"}.get(number % 10, "th")
    return f"{number:,}{suffix}"
