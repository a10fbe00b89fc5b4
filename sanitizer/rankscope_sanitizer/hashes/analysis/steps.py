"""Where two runs part, from the values of each step alone."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rankscope.core.model.finding import Finding, Kind, locate, ranks_of
from rankscope.core.model.tables import Rows
from rankscope.core.quoting import quote_stack
from rankscope.core.text import columns, name_ranks
from rankscope_sanitizer.hashes.analysis.causes import ADVICE, Cause
from rankscope_sanitizer.training.analysis.history import History
from rankscope_sanitizer.training.records import StepFlag

_RESULTS = ("loss", "gradient_hash", "after")
_MORE_DETAIL = "Record both runs with --sanitize hashes --detail always to get the operator."


class Stage(NamedTuple):
    """Something that a step reads or computes."""

    column: str
    name: str
    cause: Cause | None
    line: str
    is_local: bool = True
    """No other rank of a data-parallel group has a part in it."""


_STAGES = (
    Stage("before", "weights before the step differ", Cause.STATE, "forward"),
    Stage("batch", "batch differs", Cause.DATA, "forward"),
    Stage("generators", "state of the generator differs", Cause.RNG, "forward"),
    Stage("loss", "loss differs", None, "forward"),
    Stage("local_hash", "gradients differ before they are reduced", None, "backward"),
    Stage("gradient_hash", "gradients differ", None, "backward", is_local=False),
    Stage("states", "optimizer's state differs", Cause.STATE, "optimizer"),
    Stage("state_steps", "optimizer's state differs", Cause.STATE, "optimizer"),
    Stage("settings", "optimizer's settings differ", Cause.SETTINGS, "optimizer"),
    Stage("after", "update differs", None, "optimizer"),
)


class RankPair:
    """The steps of one rank that both runs recorded, numbered as in the first run."""

    def __init__(self, first: History, second: History, offset: int) -> None:
        self.histories = first, second
        self.offset = offset
        self.steps, *positions = np.intersect1d(
            first.steps["step"], second.steps["step"] + offset, return_indices=True
        )
        self.rows = first.steps[positions[0]], second.steps[positions[1]]

    def differs(self, column: str) -> Rows:
        first, second = (rows[column] for rows in self.rows)
        is_unequal: Rows = (first != second) & ((first == first) | (second == second))  # NaN
        if column in ("before", "batch", "generators"):
            is_unequal &= (first != 0) & (second != 0)
        if column == "generators":
            is_unequal &= (self.rows[0]["flags"] | self.rows[1]["flags"]) & StepFlag.DREW != 0
        return is_unequal

    @functools.cached_property
    def first_difference(self) -> int | None:
        steps = self.steps[np.logical_or.reduce([self.differs(column) for column in _RESULTS])]
        return int(steps[0]) if len(steps) else None

    def first_stage(self, step: int) -> Stage | None:
        at = self.steps == step
        return next((stage for stage in _STAGES if self.differs(stage.column)[at].any()), None)

    def rows_at(self, step: int) -> tuple[Rows, Rows]:
        return self.rows[0][self.steps == step][0], self.rows[1][self.steps == step][0]


def first_differing_step(pairs: dict[int, RankPair]) -> int | None:
    steps = (pair.first_difference for pair in pairs.values())
    return min((step for step in steps if step is not None), default=None)


def step_divergence(pairs: dict[int, RankPair], step: int, sees_all: bool) -> Finding:
    stages = {rank: stage for rank, pair in pairs.items() if (stage := pair.first_stage(step))}
    # The input of a later pipeline stage is no data.
    own = {
        rank: stage for rank, stage in stages.items() if not _is_passed_on(pairs[rank], stage, step)
    } or stages
    stage = min(own.values(), key=_STAGES.index)
    ranks = ranks_of(rank for rank in own if own[rank] == stage)
    pair = pairs[ranks[0]]
    earlier = pair.steps[pair.steps < step]
    is_exact = not len(earlier) or earlier[-1] == step - 1
    cause = stage.cause if is_exact else None
    shares_passes = any(
        pairs[rank].rows_at(step)[1]["flags"] & (StepFlag.EXCHANGED | StepFlag.BATCH_IS_ACTIVATION)
        for rank in stages
    )
    is_alone = sees_all and len(pairs) == 1
    is_certain = is_exact and stage.is_local and (stage.cause is not None or not shares_passes)
    module = _first_module(pair, step, stage)
    stacks = {
        rank: pairs[rank].histories[1].run.stacks[int(pairs[rank].rows_at(step)[1][stage.line])]
        for rank in ranks
    }
    evidence = []
    if stack := stacks[ranks[0]]:
        evidence += [*columns([("second run", *quote_stack(stack, pair.histories[1].rank))]), ""]
    evidence += value_evidence(pair, step)
    if not is_exact:
        evidence.append(
            f"They were equal at step {earlier[-1]}. The steps between were thinned out."
        )
    advice = [ADVICE[cause]] if cause else []
    return Finding(
        Kind.DIVERGENCE,
        f"The {stage.name} on {name_ranks(ranks)}"
        + (f", first seen in {module}" if module else ""),
        step,
        culprits=ranks if is_certain or is_alone else (),
        suspects=() if is_certain or is_alone else ranks,
        victims=ranks_of(stages.keys() - set(ranks)),
        locations=locate(stacks),
        evidence=tuple(evidence),
        advice="\n".join(
            advice if cause in (Cause.SETTINGS, Cause.DATA) else [*advice, _MORE_DETAIL]
        ),
        cause=cause.value if cause else None,
    )


def _is_passed_on(pair: RankPair, stage: Stage, step: int) -> bool:
    return stage.column == "batch" and bool(
        pair.rows_at(step)[1]["flags"] & StepFlag.BATCH_IS_ACTIVATION
    )


def value_evidence(pair: RankPair, step: int) -> Iterator[str]:
    if step not in pair.steps:
        return
    rows = pair.rows_at(step)
    for column, name in (("loss", "loss"), ("rate", "learning rate")):
        if pair.differs(column)[pair.steps == step].any():
            first, second = (float(row[column]) for row in rows)
            digits = next(
                (
                    digits
                    for digits in range(3, 17)
                    if f"{first:.{digits}g}" != f"{second:.{digits}g}"
                ),
                17,
            )
            yield (
                f"The {name} is {first:.{digits}g} in the first run and {second:.{digits}g}"
                " in the second."
            )
    first_options, second_options = (
        set(history.run.strings[int(row["options"])].split())
        for history, row in zip(pair.histories, rows, strict=True)
    )
    if first_options and second_options and first_options != second_options:
        only = [
            " ".join(sorted(options)) or "nothing else"
            for options in (first_options - second_options, second_options - first_options)
        ]
        yield f"The optimizer has {only[0]} in the first run and {only[1]} in the second."


def _first_module(pair: RankPair, step: int, stage: Stage) -> str:
    """A backward pass begins at the model's end, and spoils the gradients from there on."""
    column = "after" if stage.line == "optimizer" else "gradient_hash"
    if stage.column == "before":
        column = "before"
    second = {
        parameter.name: parameter.row_at(step - pair.offset)
        for parameter in pair.histories[1].parameters()
    }
    modules = []
    for parameter in pair.histories[0].parameters():
        row, other = parameter.row_at(step), second.get(parameter.name)
        if row is not None and other is not None and row[column] != other[column]:
            modules.append(parameter.module)
    if not modules:
        return ""
    return modules[-1] if stage.line == "backward" else modules[0]
