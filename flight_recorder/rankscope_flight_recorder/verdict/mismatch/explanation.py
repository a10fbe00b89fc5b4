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
from rankscope.core.model.run import Run
from rankscope.core.text import capitalized, columns, counted, name_ranks
from rankscope_flight_recorder.verdict import wording
from rankscope_flight_recorder.verdict.mismatch.divergence import Aspect, Divergence
from rankscope_flight_recorder.verdict.mismatch.sides import Sides
from rankscope_flight_recorder.verdict.mismatch.stories import story_behind

_ADVICE = {
    Aspect.DTYPE: "Give the tensor the same dtype on every rank; nothing converts it on the way.",
    Aspect.SIZE: "Give the tensor the same size on every rank: fix its length, or pad it.",
    Aspect.SHAPE: "Give the tensor the same shape on every rank; its elements pair up by position.",
    Aspect.REDUCE_OP: "Pass the same `op` on every rank; the result is wrong without any error.",
    Aspect.ROOT: "Every rank must name the same root.",
    Aspect.SPLITS: "Exchange the split sizes first, and use what each rank announced.",
}


def explain(run: Run, divergence: Divergence) -> Finding:
    sides = Sides(run, divergence)
    row = sides.rows[sides.one]
    blamed = {number: sides.stacks[number] for number in divergence.blamed}
    peers = {number: stack for number, stack in sides.stacks.items() if number not in blamed}
    story = story_behind(sides)
    members = (
        divergence.row_of if row["op"] in POINT_TO_POINT else run.groups[divergence.group].members
    )
    unit = "message" if row["op"] in POINT_TO_POINT else "collective"
    evidence = [
        f"group {run.groups[divergence.group].label}, {unit} {divergence.seq}",
        *columns(wording.fold({number: _cells(sides, number) for number in (*blamed, *peers)})),
        "",
        *_reasons(sides, unit),
        *story.evidence,
        *wording.quoted(run.ranks[number] for number in (sides.one, sides.other)),
    ]
    return Finding(
        Kind.MISMATCH,
        capitalized(_summary(sides) + story.summary),
        known_step(row["step"] if story.step is None else story.step),
        divergence.culprits,
        divergence.suspects,
        ranks_of(set(members) - blamed.keys()),
        _locations(sides, story.stack, blamed, peers),
        tuple(evidence),
        story.advice or _advice(sides),
        _focus=Focus(int(row["issued"]), sides.one, divergence.group, divergence.seq),
    )


def _locations(
    sides: Sides, cause: Stack, blamed: dict[int, Stack], peers: dict[int, Stack]
) -> tuple[Location, ...]:
    """Where a helper makes the call, the lines at which the stacks part follow."""
    callers = [
        {number: stack[stack.index(frame) :]}
        for number, frame in zip((sides.one, sides.other), sides.parting or (), strict=False)
        if frame.is_user_code and frame != user_frame(stack := sides.stacks[number])
    ]
    shown = {user_frame(stack) for stack in (*blamed.values(), *peers.values())}
    return locate({} if user_frame(cause) in shown else {sides.one: cause}, blamed, peers, *callers)


def _summary(sides: Sides) -> str:
    aspect, row = sides.divergence.aspect, sides.rows[sides.one]
    mine, theirs = sides.did(sides.one), sides.did(sides.other)
    we, they = name_ranks(sides.like(sides.one)), name_ranks(sides.like(sides.other))
    op = Op(row["op"]).label
    if row["op"] in POINT_TO_POINT:
        did, peer_did = ("sent", "expected") if row["op"] == Op.SEND else ("expected", "sent")
        return f"{we} {did} {mine} where {they} {peer_did} {theirs}"
    if aspect is Aspect.CALL_SITE:
        here, there = sides.parting or (mine, theirs)
        return f"the {op} of {we} from {here} paired up with that of {they} from {there}"
    return {
        Aspect.OPERATION: f"{we} called {mine} where {they} called {theirs}",
        Aspect.REDUCE_OP: f"{we} called {op} with {mine} where {they} used {theirs}",
        Aspect.ROOT: f"{we} named {mine} as the root of {op} where {they} named {theirs}",
        Aspect.SPLITS: f"the splits of {op} disagree: {sides.divergence.detail}",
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
    where = wording.place(sides.run.ranks[number], sides.stacks[number])
    return (wording.operation(row), wording.payload(sides.run, row), extra, *where)


def _reasons(sides: Sides, unit: str) -> Iterator[str]:
    divergence = sides.divergence
    sentences = []
    if divergence.agreed_before:
        sentences.append(
            f"The ranks agreed on the {counted(divergence.agreed_before, unit)} before it."
        )
    if parting := sides.parting:
        is_in_table = parting[0] == user_frame(sides.stacks[sides.one])
        lines = " and ".join(f"{one.file_name}:{one.line}" for one in parting)
        sentences.append(
            f"Their stacks part in {parting[0].function}{'' if is_in_table else f', at {lines}'}."
        )
    yield from [" ".join(sentences)] if sentences else []
    if divergence.reason:
        yield f"No majority decides, but {divergence.reason}."
    elif divergence.suspects:
        yield "Neither a majority nor the ranks' earlier calls decide which side is wrong."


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
