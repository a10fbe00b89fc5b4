"""One finding for each missing wait, however many lines and ranks ran into it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from rankscope.core.model.finding import Finding, Focus, Kind, known_step, locate, ranks_of
from rankscope.core.model.frames import Stack, user_frame
from rankscope.core.model.notes import RawNote
from rankscope.core.model.run import Rank, Run
from rankscope.core.text import capitalized, columns, name_ranks
from rankscope_sanitizer.tap.reading import Line, line_of, place_cells

_MOST_OTHER_LINES = 3


class Side(NamedTuple):
    name: str
    stack: Stack
    writes: bool
    start: int
    end: int
    is_collective: bool
    stream: int | None

    @property
    def is_in_flight(self) -> bool:
        return self.is_collective and self.stream is None


class SeenRace(NamedTuple):
    rank: Rank
    note: RawNote
    earlier: Side
    later: Side


def race_findings(run: Run) -> list[Finding]:
    causes: list[tuple[set[tuple[bool, Line]], list[SeenRace]]] = []
    for race in sorted(_races(run), key=lambda one: (one.note.step, one.note.time)):
        lines = {(False, line_of(race.earlier.stack)), (True, line_of(race.later.stack))}
        cause = next((one for one in causes if one[0] & lines), None)
        if cause is None:
            causes.append(cause := (set(), []))
        cause[0].update(lines)
        cause[1].append(race)
    return [_finding(run, races) for _, races in causes]


def _races(run: Run) -> list[SeenRace]:
    def side(data: Any) -> Side:
        start, end = map(int, data["bytes"])
        stream = None if data["stream"] is None else int(data["stream"])
        stack = run.stacks[data["stack"]]
        return Side(
            str(data["name"]), stack, data["writes"], start, end, data["collective"], stream
        )

    found = []
    for rank in run:
        for note in (note for note in rank.notes if note.kind == "race"):
            try:
                found.append(
                    SeenRace(rank, note, side(note.data["earlier"]), side(note.data["later"]))
                )
            except (KeyError, OverflowError, TypeError, ValueError):
                run.leave_out(f"a race of rank {rank.number}", "its record is damaged")
    return found


def _finding(run: Run, races: Sequence[SeenRace]) -> Finding:
    first = next((race for race in races if race.note.data.get("certain")), races[0])
    firsts = {race.rank.number: race for race in (*reversed(races), first)}
    certain = {race.rank.number for race in races if race.note.data.get("certain")}
    wait = _wait_for(run, first)
    return Finding(
        Kind.RACE,
        capitalized(_summary(first, name_ranks(certain or firsts))),
        known_step(first.note.step),
        ranks_of(certain),
        ranks_of(set(firsts) - certain),
        locations=locate(
            {rank: race.later.stack for rank, race in firsts.items()},
            {rank: race.earlier.stack for rank, race in firsts.items()},
            {first.rank.number: wait},
        ),
        evidence=_evidence(first, races, wait),
        advice=_advice(first),
        _focus=Focus(first.note.time, first.rank.number),
    )


def _wait_for(run: Run, race: SeenRace) -> Stack:
    for note in race.rank.notes:
        waited, waiter = note.data.get("of_stack"), note.data.get("stack")
        is_wait = note.kind == "race_wait" and type(waited) is int and type(waiter) is int
        if is_wait and run.stacks[note.data["of_stack"]] == race.earlier.stack:
            return run.stacks[note.data["stack"]]
    return ()


def _summary(race: SeenRace, who: str) -> str:
    earlier, later = race.earlier, race.later
    possibly = "" if race.note.data.get("certain") else "possibly "
    did = f"{who} {possibly}{'wrote to' if later.writes else 'read'}"
    doing = "writing" if earlier.writes else "reading"
    if race.note.data.get("reused"):
        return f"{did} freed memory in {later.name} that another stream may still be {doing}"
    if earlier.is_in_flight:
        return f"{did} a tensor in {later.name} while its {earlier.name} was in flight"
    return f"{did} a tensor in {later.name} that another stream may still be {doing}"


def _evidence(first: SeenRace, races: Sequence[SeenRace], wait: Stack) -> tuple[str, ...]:
    def row(side: Side) -> tuple[str, ...]:
        stream = "" if side.stream is None else f"stream {side.stream:#x}"
        touch = f"{'writes' if side.writes else 'reads'} bytes {side.start:,}-{side.end:,}"
        return side.name, stream, touch, *place_cells(side.stack, first.rank)

    rows = [row(first.earlier), row(first.later)]
    rows += [("wait", "", "comes too late", *place_cells(wait, first.rank))] if wait else []
    lines = columns(rows)
    if not wait:
        lines.append(
            "No wait lies between them."
            if first.later.stream is not None
            else "No wait for it was seen."
        )
    if not first.note.data.get("certain"):
        lines.append("Their ranges overlap, but with strides too many to compare the elements.")
    others = {line_of(race.later.stack): user_frame(race.later.stack) for race in races}
    del others[line_of(first.later.stack)]
    if others:
        lines.append(
            f"It also races at {', '.join(map(str, [*others.values()][:_MOST_OTHER_LINES]))}."
        )
    return tuple(lines)


def _advice(race: SeenRace) -> str:
    frame = user_frame(race.later.stack)
    before = f"before line {frame.line}" if frame else "first"
    if race.note.data.get("reused"):
        return "Call record_stream(the stream that uses it) on the old tensor before it is freed."
    if race.earlier.is_in_flight:
        return f"Wait for the {race.earlier.name} {before}, or give it a copy of the tensor."
    return f"Make the second stream wait for the first {before}, with wait_stream or an event."
