"""One finding for each missing wait, however many lines and ranks ran into it."""

from collections.abc import Sequence
from typing import NamedTuple

from rankscope.core.model.finding import Finding, Focus, Kind, known_step, locate, ranks_of
from rankscope.core.model.frames import Stack, user_frame
from rankscope.core.model.run import Rank, Run
from rankscope.core.quoting import quote_stack
from rankscope.core.text import capitalized, columns, name_ranks
from rankscope_sanitizer.race.notes import LateWait, NotedAccess, RaceNote
from rankscope_sanitizer.tap.reading import Line, line_of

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
    note: RaceNote
    earlier: Side
    later: Side


def race_findings(run: Run) -> list[Finding]:
    causes: list[tuple[set[tuple[bool, Line]], list[SeenRace]]] = []
    for race in sorted(_races(run), key=lambda race: (race.note.step, race.note.time)):
        lines = {(False, line_of(race.earlier.stack)), (True, line_of(race.later.stack))}
        cause = next((known for known in causes if known[0] & lines), None)
        if cause is None:
            causes.append(cause := (set(), []))
        cause[0].update(lines)
        cause[1].append(race)
    return [_finding(run, races) for _, races in causes]


def _races(run: Run) -> list[SeenRace]:
    def side(access: NotedAccess) -> Side:
        stack = run.stacks[access.stack]
        return Side(
            access.name, stack, access.writes, *access.bytes, access.collective, access.stream
        )

    races = []
    for rank in run:
        notes = rank.notes_of(RaceNote)
        races += [SeenRace(rank, note, side(note.earlier), side(note.later)) for note in notes]
        if len(notes) < sum(raw.kind == RaceNote.KIND for raw in rank.notes):
            run.leave_out(f"a race of rank {rank.number}", "its record is damaged")
    return races


def _finding(run: Run, races: Sequence[SeenRace]) -> Finding:
    first = next((race for race in races if race.note.certain), races[0])
    firsts = {race.rank.number: race for race in (*reversed(races), first)}
    certain = {race.rank.number for race in races if race.note.certain}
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
    for wait in race.rank.notes_of(LateWait):
        if run.stacks[wait.of_stack] == race.earlier.stack:
            return run.stacks[wait.stack]
    return ()


def _summary(race: SeenRace, who: str) -> str:
    earlier, later = race.earlier, race.later
    possibly = "" if race.note.certain else "possibly "
    did = f"{who} {possibly}{'wrote to' if later.writes else 'read'}"
    doing = "writing" if earlier.writes else "reading"
    if race.note.reused:
        return f"{did} freed memory in {later.name} that another stream may still be {doing}"
    if earlier.is_in_flight:
        return f"{did} a tensor in {later.name} while its {earlier.name} was in flight"
    return f"{did} a tensor in {later.name} that another stream may still be {doing}"


def _evidence(first: SeenRace, races: Sequence[SeenRace], wait: Stack) -> tuple[str, ...]:
    def row(side: Side) -> tuple[str, ...]:
        stream = "" if side.stream is None else f"stream {side.stream:#x}"
        touch = f"{'writes' if side.writes else 'reads'} bytes {side.start:,}-{side.end:,}"
        return side.name, stream, touch, *quote_stack(side.stack, first.rank)

    rows = [row(first.earlier), row(first.later)]
    rows += [("wait", "", "comes too late", *quote_stack(wait, first.rank))] if wait else []
    lines = columns(rows)
    if not wait:
        lines.append(
            "No wait lies between them."
            if first.later.stream is not None
            else "No wait for it was seen."
        )
    if not first.note.certain:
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
    if race.note.reused:
        return "Call record_stream(the stream that uses it) on the old tensor before it is freed."
    if race.earlier.is_in_flight:
        return f"Wait for the {race.earlier.name} {before}, or give it a copy of the tensor."
    return f"Make the second stream wait for the first {before}, with wait_stream or an event."
