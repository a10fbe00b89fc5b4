"""One finding for each line whose NaN or infinity did harm, and a hint where it did none."""

from collections.abc import Iterator, Sequence

from rankscope.core.model.finding import Finding, Focus, Kind, known_step, locate, ranks_of
from rankscope.core.model.frames import Stack, user_frame
from rankscope.core.model.run import Run
from rankscope.core.quoting import quote_stack
from rankscope.core.text import capitalized, columns, name_ranks
from rankscope_sanitizer.nan.analysis.trail import Record, Trail, records, trails
from rankscope_sanitizer.nan.records import Cause, Event, Value
from rankscope_sanitizer.tap.reading import Line, line_of

_MOST_HINTS = 3
_GENERATED_MODULES = ("<lambda>", "GraphModule")
_REACHED = {Event.WEIGHTS: "the weights", Event.LOSS: "the loss", Event.READ: "a result"}
_ADVICE = {
    Cause.MADE: "Keep its inputs in range there: add an epsilon, clamp, or use a wider dtype.",
    Cause.FROM_MASK: "Look for a row that is masked whole, or a mask that is multiplied by 0.",
    Cause.RECEIVED: "If every rank is in this input and had the check on, the sum overflowed.",
    Cause.COMPILED: "To have the operator named, run once with TORCH_COMPILE_DISABLE=1.",
    Cause.FOUND: "Check the batch, a loaded file, and any `empty` tensor that is not filled whole.",
    Cause.CONSTANT: "Mask the value before it is computed with.",
}
_BACKWARD_ADVICE = (
    "The forward result was finite, but its derivative is not, as that of sqrt at 0.\n"
    "Keep the input away from that point; masking the result with `where` does not help."
)


def faults(run: Run) -> list[list[Trail]]:
    """The trails of each cause, the earliest first."""
    all_trails = trails(run)
    # Once the weights are spoiled, whatever else goes wrong follows from that.
    lost = [
        trail.harm["event_step"] for trail in all_trails if trail.harm["event"] == Event.WEIGHTS
    ]
    by_line: dict[Line, list[Trail]] = {}
    # One fault has many echoes in its step: in its derivative, and where it is recomputed.
    firsts: dict[tuple[int, int], Record] = {}
    strays = []
    for trail in all_trails:
        is_later = lost and trail.origin["step"] > max(min(lost), all_trails[0].origin["step"])
        if is_later or trail.doubted is not None or trail.origin["cause"] == Cause.RECEIVED:
            strays.append(trail._replace(doubted=None) if is_later else trail)
        else:
            origin = firsts.setdefault((trail.origin.rank, trail.origin["step"]), trail.origin)
            by_line.setdefault(origin.line(run), []).append(trail._replace(origin=origin))
    causes = list(by_line.values()) or [[]]
    if causes[0]:
        strays = [trail._replace(origin=causes[0][0].origin, first_send=None) for trail in strays]
    causes[0] += strays
    return [cause for cause in causes if cause]


def finding_of(run: Run, cause: Sequence[Trail]) -> Finding:
    origin = cause[0].origin
    makers = {trail.origin.rank: trail.origin for trail in reversed(cause)}
    is_known = origin["cause"] != Cause.RECEIVED
    culprits = ranks_of(makers) if is_known else ()
    harmed = {trail.harm.rank for trail in cause}
    suspects = ranks_of(trail.doubted for trail in cause if trail.doubted is not None)
    evidence = _evidence(run, cause, name_ranks(makers))
    if suspects:
        others = name_ranks(suspects)
        evidence += (f"A value of unknown origin then appeared on {others}, probably this one.",)
    is_derivative = origin["node"] and origin["cause"] == Cause.MADE
    return Finding(
        Kind.NAN,
        capitalized(_summary(run, origin, name_ranks(makers))),
        known_step(origin["step"]),
        culprits,
        suspects,
        victims=ranks_of(harmed - {*culprits, *suspects}),
        locations=tuple(dict.fromkeys(locate(*_sides(run, makers)))),
        evidence=evidence,
        advice=_BACKWARD_ADVICE if is_derivative else _ADVICE[Cause(origin["cause"])],
        _focus=Focus(origin["time"], origin.rank),
    )


def hints(run: Run) -> Iterator[Finding]:
    by_line: dict[Line, dict[int, Record]] = {}
    for record in sorted(records(run, Event.AROSE), key=lambda record: record["step"]):
        frame = user_frame(record.stack(run))
        if frame and frame.is_user_code:
            by_line.setdefault(record.line(run), {}).setdefault(record.rank, record)
    for makers in list(by_line.values())[:_MOST_HINTS]:
        first = next(iter(makers.values()))
        yield Finding(
            Kind.HINT,
            capitalized(_summary(run, first, name_ranks(makers)))
            + ", which reached neither the loss nor the weights",
            known_step(first["step"]),
            locations=locate({rank: one.stack(run) for rank, one in makers.items()}),
            evidence=("  ".join(quote_stack(first.stack(run), run.ranks[first.rank])),),
            _focus=Focus(first["time"], first.rank),
        )


def _value(value: int) -> str:
    return "infinity" if value == Value.INFINITE else "NaN"


def _summary(run: Run, origin: Record, who: str) -> str:
    operator, value = run.strings[origin["operator"]], _value(origin["value"])
    if origin["node"]:
        operator += f" of the backward node {run.strings[origin['node']]}"
    module = run.strings[origin["module"]]
    if module and not module.endswith(_GENERATED_MODULES):
        operator += f", in module {module}"
    return {
        Cause.MADE: f"{who} turned finite inputs into {value} in {operator}",
        Cause.FROM_MASK: f"{who} turned an infinite constant or mask into NaN in {operator}",
        Cause.RECEIVED: f"{who} got {value} from {operator}, which no rank is known to have sent",
        Cause.COMPILED: f"{who} got NaN out of compiled code, or from the data that went into it",
        Cause.FOUND: f"{who} passed a tensor that already held {value} to {operator}",
        Cause.CONSTANT: f"{who} wrote a constant {value} with {operator}",
    }[Cause(origin["cause"])]


def _sides(run: Run, makers: dict[int, Record]) -> Iterator[dict[int, Stack]]:
    yield {rank: origin.stack(run) for rank, origin in makers.items()}
    for column in ("stack", "turned", "before"):
        yield {rank: run.stacks[origin[column]] for rank, origin in makers.items()}


def _evidence(run: Run, cause: Sequence[Trail], who: str) -> tuple[str, ...]:
    origin = cause[0].origin
    rows: list[tuple[str, ...]] = []

    def add(ranks: str, what: str, stack: int, record: Record = origin) -> None:
        if stack:
            rows.append((ranks, what, *quote_stack(run.stacks[stack], run.ranks[record.rank])))

    is_compiled = origin["cause"] == Cause.COMPILED
    add(who, "compiled code" if is_compiled else "the infinity", origin["before"])
    add(who, f"forward of {run.strings[origin['node']]}", origin["forward"])
    add(who, f"{_value(origin['value'])} in {run.strings[origin['operator']]}", origin["stack"])
    if line_of(run.stacks[origin["turned"]]) != origin.line(run):
        add(who, f"NaN in {run.strings[origin['turned_by']]}", origin["turned"])
    if send := min(
        (trail.first_send for trail in cause if trail.first_send), key=_when, default=None
    ):
        what = f"spread by {run.strings[send['event_name']]}"
        add(name_ranks([send.rank]), what, send["event_stack"], send)
    harms = [trail.harm for trail in cause]
    harms.sort(key=lambda harm: (harm["event_step"], -harm["event"]))
    for event in dict.fromkeys(Event(harm["event"]) for harm in harms):
        first, *more = (harm for harm in harms if harm["event"] == event)
        step = first["event_step"]
        ranks = name_ranks(harm.rank for harm in (first, *more) if harm["event_step"] == step)
        add(ranks, f"in {_REACHED[event]} at step {step}", first["event_stack"], first)
    return tuple(columns(rows))


def _when(send: Record) -> tuple[int, int]:
    return send["event_step"], send["event_ordinal"]
