"""Reports resources that pile up, and those that a job left open."""

import re
from collections.abc import Callable, Iterator, Sequence

from rankscope.core.model.finding import Finding, Focus, Kind, locate, ranks_of
from rankscope.core.model.run import Rank, Run
from rankscope.core.text import byte_size, capitalized, columns, name_ranks
from rankscope_sanitizer.memory.analysis import wording
from rankscope_sanitizer.memory.history import History
from rankscope_sanitizer.memory.notes import Descriptors
from rankscope_sanitizer.memory.tables import USAGE
from rankscope_sanitizer.resources.analysis.leftovers import (
    LEAST_GROWTH,
    RESOURCES,
    Leftover,
    has_finished,
    import_chain,
    leftovers_of,
)
from rankscope_sanitizer.resources.analysis.phrases import WORDS, count_of, outlook, rate_of, trend
from rankscope_sanitizer.resources.kinds import ResourceKind

_USERS_OF = {
    "descriptors": (
        ResourceKind.FILE,
        ResourceKind.SOCKET,
        ResourceKind.SHARED_MEMORY,
        ResourceKind.PROCESS_GROUP,
    ),
    "threads": (ResourceKind.THREAD, ResourceKind.PROCESS_GROUP),
}
_RAN_OUT = {
    "descriptors": re.compile(r"Too many open files|received 0 items of ancdata"),
    "threads": re.compile(r"can't start new thread"),
}
_NATIVE = "C code made them, such as that of `mmap` or of a native library, so they have no line."
_TO_SEE_LINES = "To see the lines that make them, run with `--sanitize resources`."


def analyze(run: Run) -> Iterator[Finding]:
    histories = [History(rank) for rank in run if rank.has(USAGE)]
    leftovers = [one for history in histories for one in leftovers_of(run, history)]
    with_groups = {one.rank.number for one in leftovers if one.kind is ResourceKind.PROCESS_GROUP}
    some_destroy = any(has_finished(rank) and rank.number not in with_groups for rank in run)
    growing = [one for one in leftovers if one.growth]
    faults = [one for one in leftovers if not one.growth and _is_fault(one, some_destroy)]
    yield from map(_finding, _by_line(growing))
    yield from _unexplained_growth(histories, growing)
    yield from map(_finding, _by_line(faults))
    left = [one for one in leftovers if has_finished(one.rank) and not one.growth]
    if harmless := [one for one in left if not _is_fault(one, some_destroy)]:
        yield _hint(harmless)


def explain(run: Run, finding: Finding) -> Iterator[str]:
    """Names the lines that hold most, for a rank that ran out of descriptors or threads."""
    for rank in run if finding.kind == Kind.CRASH else ():
        for what, message in _RAN_OUT.items():
            if rank.number in finding.culprits and message.search(rank.ending.message):
                held = leftovers_of(run, History(rank))
                held = [one for one in held if one.open and one.kind in _USERS_OF[what]]
                if held:
                    yield f"Most of rank {rank.number}'s {what} were held by:"
                yield from _table(held, lambda one: one.open) if held else [_TO_SEE_LINES]
                return


def _is_fault(leftover: Leftover, some_destroy_groups: bool) -> bool:
    if not leftover.is_users:
        return False
    is_repeated = leftover.left_at_exit > 1 and leftover.steps[1] > leftover.steps[0]
    # One daemon thread, and groups that every rank keeps, are meant to last as long as the job.
    if leftover.kind is ResourceKind.THREAD:
        return is_repeated
    if leftover.kind is ResourceKind.PROCESS_GROUP:
        return is_repeated or bool(leftover.left_at_exit and some_destroy_groups)
    # A failure drops what is in flight.
    dropped = leftover.implicit and not leftover.rank.ending.error_type
    return bool(leftover.left_at_exit or dropped)


def _by_line(leftovers: Sequence[Leftover]) -> list[list[Leftover]]:
    at: dict[object, list[Leftover]] = {}
    for one in leftovers:
        at.setdefault((one.kind, one.frame and str(one.frame)), []).append(one)
    return sorted(at.values(), key=lambda own: -max(one.open + one.implicit for one in own))


def _finding(leftovers: Sequence[Leftover]) -> Finding:
    worst = max(leftovers, key=lambda one: one.open + one.implicit)
    own = [one for one in leftovers if one.rank is worst.rank]
    ranks = ranks_of(one.rank.number for one in leftovers)
    words = WORDS[worst.kind]
    if worst.growth:
        rate = sum(one.growth.per_turn for one in own if one.growth)
        deed = f"{wording.ranks_leak(ranks)} {rate_of(rate, words.one, words.many, worst.history)}"
    else:
        count = count_of(sum(one.implicit + one.left_at_exit for one in own), worst.kind)
        deed = f"{name_ranks(ranks)} left {count} {words.left}"
    stacks = {one.rank.number: one.stack for one in leftovers} | {worst.rank.number: worst.stack}
    return Finding(
        Kind.RESOURCE_LEAK,
        capitalized(f"{deed}, made at {worst.frame}" if worst.frame else deed),
        step=worst.steps[0] if worst.history.has_steps else None,
        culprits=ranks,
        locations=locate(stacks, {rank: wording.calling_stack(stacks[rank]) for rank in stacks}),
        evidence=tuple(_evidence(worst)),
        advice=words.advice,
        _focus=Focus(rank=worst.rank.number),
    )


def _evidence(leftover: Leftover) -> Iterator[str]:
    yield "  ".join(wording.holder_cells(leftover.stack, leftover.rank)).rstrip()
    yield from (f"  {line}" for line in wording.called_from(leftover.stack))
    if chain := import_chain(leftover.stack):
        yield "  during the imports " + " -> ".join(f"{one.file_name}:{one.line}" for one in chain)
    if leftover.example:
        yield f"  for example {leftover.example}"
    if leftover.growth:
        yield trend(leftover.history, leftover.growth, WORDS[leftover.kind].many)
        if leftover.kind is ResourceKind.SHARED_MEMORY:
            gain = leftover.history.gain("shared", leftover.growth)
            yield from [f"Its shared memory grew by {byte_size(gain)}."] if gain > 0 else ()
        for what, kinds in _USERS_OF.items():
            yield from outlook(leftover.history, what) if leftover.kind in kinds else ()
    elif leftover.implicit and leftover.kind is not ResourceKind.WORK:
        yield "Only a finalizer cleaned up, which runs late or, after a kill, never."


def _unexplained_growth(
    histories: Sequence[History], growing: Sequence[Leftover]
) -> Iterator[Finding]:
    explained = {(one.rank.number, one.kind) for one in growing}
    for what, least in LEAST_GROWTH.items():
        found = [
            (history, growth)
            for history in histories
            if not any((history.rank.number, kind) in explained for kind in _USERS_OF[what])
            and (growth := history.growth(what, least))
        ]
        if found:
            history, growth = max(found, key=lambda one: one[1].per_turn)
            ranks = ranks_of(history.rank.number for history, _ in found)
            rate = rate_of(growth.per_turn, what[:-1], what, history)
            was_watched = history.rank.has(RESOURCES)
            yield Finding(
                Kind.RESOURCE_LEAK,
                capitalized(f"{wording.ranks_leak(ranks)} {rate}"),
                step=history.step_at(growth.first_turn),
                culprits=ranks,
                evidence=(
                    trend(history, growth, what),
                    *(_commonest(history.rank) if what == "descriptors" else ()),
                    *outlook(history, what),
                ),
                advice=_NATIVE if was_watched else _TO_SEE_LINES,
                _focus=Focus(history.time_at(growth.first_turn), history.rank.number),
            )


def _commonest(rank: Rank) -> Iterator[str]:
    for note in rank.notes_of(Descriptors)[-1:]:
        if note.alike >= LEAST_GROWTH["descriptors"]:
            yield (
                f"At step {note.step}, {note.alike:,} of its descriptors "
                f"led to the like of {note.example}."
            )


def _hint(leftovers: Sequence[Leftover]) -> Finding:
    ranks = name_ranks(one.rank.number for one in leftovers)
    return Finding(
        Kind.HINT,
        capitalized(f"{ranks} left resources that a library owns or that last as long as the job"),
        evidence=tuple(_table(leftovers, lambda one: one.left_at_exit + one.implicit)),
    )


def _table(leftovers: Sequence[Leftover], count: Callable[[Leftover], int]) -> list[str]:
    """Each line's count is that of the first rank that has it."""
    totals = [
        (sum(count(one) for one in own if one.rank is own[0].rank), own[0])
        for own in _by_line(leftovers)
    ]
    rows = [
        [count_of(total, one.kind), *wording.holder_cells(one.stack, one.rank)]
        for total, one in sorted(totals, key=lambda pair: -pair[0])[: wording.MOST_LINES]
    ]
    return [f"  {row}" for row in columns(rows)]
