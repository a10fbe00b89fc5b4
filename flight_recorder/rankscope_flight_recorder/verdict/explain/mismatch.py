"""Puts a divergence into words."""

from collections.abc import Iterator

from rankscope.core.model.collectives import POINT_TO_POINT, Op
from rankscope.core.model.finding import (
    Finding,
    Focus,
    Kind,
    Location,
    known_step,
    locate,
    ranks_of,
)
from rankscope.core.model.frames import Stack, user_frame
from rankscope.core.quoting import quote_stack
from rankscope.core.text import capitalized, columns, counted, name_ranks
from rankscope_flight_recorder.verdict import wording
from rankscope_flight_recorder.verdict.explain import tables
from rankscope_flight_recorder.verdict.explain.background import background_of
from rankscope_flight_recorder.verdict.explain.sides import Sides
from rankscope_flight_recorder.verdict.job_state import JobState
from rankscope_flight_recorder.verdict.mismatch.divergence import Aspect, Divergence

_ADVICE = {
    Aspect.DTYPE: "Give the tensor the same dtype on every rank; nothing converts it on the way.",
    Aspect.SIZE: "Give the tensor the same size on every rank: fix its length, or pad it.",
    Aspect.SHAPE: "Give the tensor the same shape on every rank; its elements pair up by position.",
    Aspect.REDUCE_OP: "Pass the same `op` on every rank; the result is wrong without any error.",
    Aspect.ROOT: "Every rank must name the same root.",
    Aspect.SPLITS: "Exchange the split sizes first, and use what each rank announced.",
}


def explain(state: JobState, divergence: Divergence) -> Finding:
    run = state.run
    sides = Sides(run, divergence)
    row = sides.rows[sides.blamed]
    blamed = {number: sides.stacks[number] for number in divergence.blame.blamed}
    peers = {number: stack for number, stack in sides.stacks.items() if number not in blamed}
    background = background_of(sides)
    members = (
        divergence.row_of if row["op"] in POINT_TO_POINT else run.groups[divergence.group].members
    )
    unit = "message" if row["op"] in POINT_TO_POINT else "collective"
    evidence = [
        f"group {run.groups[divergence.group].label}, {unit} {divergence.seq}",
        *columns(wording.fold({number: _cells(sides, number) for number in (*blamed, *peers)})),
        "",
        *_reasons(sides, unit),
        *background.evidence,
        *wording.quoted(run.ranks[number] for number in (sides.blamed, sides.peer)),
    ]
    return Finding(
        Kind.MISMATCH,
        capitalized(_summary(sides) + background.summary),
        known_step(row["step"] if background.step is None else background.step),
        divergence.blame.culprits,
        divergence.blame.suspects,
        ranks_of(set(members) - blamed.keys()),
        _locations(sides, background.stack, blamed, peers),
        tuple(evidence),
        background.advice or _advice(sides),
        _focus=Focus(int(row["issued"]), sides.blamed, divergence.group, divergence.seq),
    )


def _locations(
    sides: Sides, cause: Stack, blamed: dict[int, Stack], peers: dict[int, Stack]
) -> tuple[Location, ...]:
    """Where a helper makes the call, the lines at which the stacks diverge follow."""
    callers = [
        {number: stack[stack.index(frame) :]}
        for number, frame in zip((sides.blamed, sides.peer), sides.parting or (), strict=False)
        if frame.is_user_code and frame != user_frame(stack := sides.stacks[number])
    ]
    shown = {user_frame(stack) for stack in (*blamed.values(), *peers.values())}
    return locate(
        {} if user_frame(cause) in shown else {sides.blamed: cause}, blamed, peers, *callers
    )


def _summary(sides: Sides) -> str:
    aspect, row = sides.divergence.aspect, sides.rows[sides.blamed]
    mine, theirs = sides.did(sides.blamed), sides.did(sides.peer)
    we, they = name_ranks(sides.like(sides.blamed)), name_ranks(sides.like(sides.peer))
    op = Op(row["op"]).label
    if row["op"] in POINT_TO_POINT:
        did, peer_did = ("sent", "expected") if row["op"] == Op.SEND else ("expected", "sent")
        return f"{we} {did} {mine} where {they} {peer_did} {theirs}"
    if split := sides.divergence.wrong_split:
        return (
            f"the splits of {op} disagree: rank {split.sender} sends {split.sent:,} elements to "
            f"rank {split.receiver}, which expects {split.expected:,}"
        )
    if aspect is Aspect.CALL_SITE:
        here, there = sides.parting or (mine, theirs)
        return f"the {op} of {we} from {here} paired up with that of {they} from {there}"
    return {
        Aspect.OPERATION: f"{we} called {mine} where {they} called {theirs}",
        Aspect.REDUCE_OP: f"{we} called {op} with {mine} where {they} used {theirs}",
        Aspect.ROOT: f"{we} named {mine} as the root of {op} where {they} named {theirs}",
    }.get(aspect, f"{we} passed {mine} to {op} where {they} passed {theirs}")


def _cells(sides: Sides, number: int) -> tuple[str, ...]:
    row = sides.rows[number]
    call = sides.run.calls[row["call"]]
    extra = {
        Aspect.REDUCE_OP: call.reduce_op.upper(),
        Aspect.ROOT: f"root {row['peer']}",
        Aspect.SPLITS: f"sends {list(call.input_splits[:8]) or 'evenly'}, "
        f"expects {list(call.output_splits[:8]) or 'evenly'}",
    }.get(sides.divergence.aspect, "")
    where = quote_stack(sides.stacks[number], sides.run.ranks[number])
    return (wording.operation(row), wording.payload(sides.run, row), extra, *where)


def _reasons(sides: Sides, unit: str) -> Iterator[str]:
    divergence = sides.divergence
    sentences = []
    if divergence.agreed_before:
        sentences.append(
            f"The ranks agreed on the {counted(divergence.agreed_before, unit)} before it."
        )
    if parting := sides.parting:
        is_in_table = parting[0] == user_frame(sides.stacks[sides.blamed])
        lines = " and ".join(frame.place for frame in parting)
        where = "" if is_in_table else f", at {lines}"
        sentences.append(f"Their stacks diverge in {parting[0].function}{where}.")
    yield from [" ".join(sentences)] if sentences else []
    yield from tables.ground_of(divergence.blame)


def _advice(sides: Sides) -> str:
    if sides.divergence.aspect in _ADVICE and not sides.parting:
        return _ADVICE[sides.divergence.aspect]
    if parting := sides.parting:
        first = min(parting, key=lambda frame: frame.line)
        return (
            f"Make the conditions around line {first.line} of {first.file_name} the same on every "
            "rank."
        )
    return "Every rank must call the same collectives in the same order."
