"""The finding for two runs that part in a step whose operators were hashed."""

from collections.abc import Iterator

from rankscope.core.model.finding import Finding, Kind, locate, ranks_of
from rankscope.core.quoting import quote_stack
from rankscope.core.text import capitalized, columns, name_ranks
from rankscope_sanitizer.hashes.analysis.causes import ADVICE, Cause
from rankscope_sanitizer.hashes.analysis.origins import Origin, Search
from rankscope_sanitizer.hashes.analysis.sides import Side
from rankscope_sanitizer.hashes.analysis.trace import Call
from rankscope_sanitizer.hashes.records import SiteKind


def first_divergence(
    sides: dict[int, Side], last_step: int | None, sees_all: bool
) -> Finding | None:
    """`sides` are those of the second run, by rank."""
    for step in common_steps(sides):
        if last_step is not None and step > last_step:
            break
        hashed = {
            rank: side
            for rank, side in sides.items()
            if step in side.trace.ranges and step in side.other_trace.ranges
        }
        if all(side.is_equal_in(step) for side in hashed.values()):
            continue
        search = Search(hashed, step)
        if origins := search.origins():
            return _finding(origins, search.changes_results, sees_all and len(hashed) == len(sides))
    return None


def common_steps(sides: dict[int, Side]) -> list[int]:
    of_ranks = (
        side.trace.ranges.keys() & side.other_trace.ranges.keys() for side in sides.values()
    )
    return sorted(set().union(*of_ranks))


def _finding(origins: list[Origin], changes_results: bool, sees_all: bool) -> Finding:
    firsts: dict[int, Origin] = {}
    for origin in sorted(origins, key=lambda origin: origin.order):
        firsts.setdefault(origin.side.rank, origin)
    beginnings = {
        rank: origin for rank, origin in firsts.items() if not origin.is_received
    } or firsts
    first = next(iter(beginnings.values()))
    beginnings = {
        rank: origin for rank, origin in beginnings.items() if origin.call.step == first.call.step
    }
    cause = Cause.OPERATOR if first.is_received and sees_all else first.cause
    # What a collective got wrong may have happened on any of its ranks, or between them.
    is_certain = not first.is_received and (cause is not None or len(firsts) == 1)
    ranks = ranks_of(beginnings)
    victims = ranks_of(firsts.keys() - beginnings.keys())
    stacks = {rank: origin.call.stack for rank, origin in beginnings.items()}
    return Finding(
        Kind.DIVERGENCE,
        capitalized(_summary(first, cause, name_ranks(ranks))),
        first.call.step,
        culprits=ranks if is_certain else (),
        suspects=() if is_certain else ranks,
        victims=victims,
        locations=locate(stacks),
        evidence=tuple(_evidence(first, [firsts[rank] for rank in victims], changes_results)),
        advice=ADVICE[cause] if cause else _advice_without_cause(first),
        cause=cause.value if cause else None,
    )


def _summary(origin: Origin, cause: Cause | None, ranks: str) -> str:
    call, what = origin.call, describe(origin.call)
    run = "second" if origin.side.is_second else "first"
    if origin.is_received:
        others = (
            "although every rank gave it equal inputs"
            if cause
            else "from a rank whose hashes are missing"
        )
        return f"the {call.site.name} on {ranks} brought another result, {others}"
    if cause is Cause.OPERATOR:
        return f"the operator {what} gave another result for equal inputs on {ranks}"
    if cause is Cause.SETTINGS:
        return f"the settings of {call.site.name} differ on {ranks}"
    if cause is Cause.STATE:
        return (
            f"the value of {origin.state} differs on {ranks}, and no operator made it so".replace(
                "the value of the ", "the "
            )
        )
    other = origin.side.counterpart(call)
    if cause is Cause.RNG and other is None:
        return f"the {run} run draws random numbers in {what} on {ranks}, and the other does not"
    if cause is Cause.RNG:
        return f"the generator from which {what} draws has another state on {ranks}"
    if cause is Cause.CODE and other is None:
        return f"the {run} run calls {what} on {ranks}, and the other does not"
    if cause is Cause.CODE:
        return f"the operator {what} is called with other arguments on {ranks}"
    origin_of_it = "from outside" if cause else "that no operator wrote"
    return f"a tensor {origin_of_it} differs on {ranks}, and is first read by {what}"


def describe(call: Call) -> str:
    """`addmm (linear) in Net.head`"""
    site = call.site
    name = site.name if site.outer in ("", site.name) else f"{site.name} ({site.outer})"
    if call.backward:
        return f"{name} in the backward pass"
    return f"{name} in {site.module}" if site.module else name


def _evidence(first: Origin, later: list[Origin], changes_results: bool) -> Iterator[str]:
    side, call = first.side, first.call
    calls = {side: call, side.opposite: side.counterpart(call)}
    table = [
        (
            f"{'second' if of_run.is_second else 'first'} run",
            its_call.site.name,
            *quote_stack(its_call.stack, of_run.trace.rank),
        )
        for of_run, its_call in sorted(calls.items(), key=lambda item: item[0].is_second)
        if its_call
    ]
    yield from columns(table)
    yield ""
    if not changes_results:
        yield "The difference was lost again: the step's loss, gradients and weights are equal."
    elif first.cause is not Cause.SETTINGS:
        yield "All that the results depend on was equal before this call."
    if received := [origin for origin in later if origin.call.site.kind == SiteKind.COLLECTIVE]:
        ranks = name_ranks(origin.side.rank for origin in received)
        yield f"{capitalized(ranks)} only received the difference, in {received[0].call.site.name}."


def _advice_without_cause(origin: Origin) -> str:
    if origin.is_received:
        return "Compare the dumps of all ranks."
    if origin.side.trace.has_compiled_kernels:
        return "A compiled kernel may have written it. Run both with TORCH_COMPILE_DISABLE=1."
    return "Look for a kernel that is no torch operator, such as one from Triton."
