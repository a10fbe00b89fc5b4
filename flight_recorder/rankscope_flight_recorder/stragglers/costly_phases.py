"""Evaluations and checkpoints are no fault, but the reader should know when they cost much."""

from collections.abc import Collection, Iterator

from rankscope.core.model.finding import Finding, Focus, Kind, known_step, locate, ranks_of
from rankscope.core.model.frames import user_frame
from rankscope.core.model.phase import Phase
from rankscope.core.model.run import Rank, Run
from rankscope.core.model.tables import Rows
from rankscope.core.quoting import quote_stack
from rankscope.core.text import capitalized, columns, counted, duration, name_ranks
from rankscope.core.timing.freezes import active_lengths, suspensions
from rankscope.core.timing.intervals import Intervals, between
from rankscope.core.timing.phase_costs import SlowReturn, billed_phases, slow_return
from rankscope.core.timing.phases import PHASES
from rankscope.core.timing.sampled_lines import Window, costliest_lines

_LEAST_SHARE = 0.1
_LEAST_COST_NS = 2 * 10**9
_MOST_RANKS_EXAMINED = 16
_ADVICE = {
    Phase.EVALUATION: "Evaluate less often, or on fewer samples.",
    Phase.CHECKPOINT: "Save less often, or in the background, as with "
    "torch.distributed.checkpoint.async_save.",
}
_ADVICE_FOR_SOME_RANKS = "Split the evaluation between all ranks, or evaluate less often."
_ADVICE_FOR_SLOW_RETURNS = (
    "If a DataLoader starts its workers anew there, set persistent_workers=True."
)


def costly_phases(run: Run, awaited: Collection[Phase]) -> Iterator[Finding]:
    """The `awaited` ones made a rank wait as long as a hang, so they are always reported."""
    for phase in _ADVICE:
        rows_of = {rank.number: rows for rank in run if len(rows := _ended(run, rank, phase))}
        costs = {number: _cost(run, run.ranks[number], rows) for number, rows in rows_of.items()}
        costliest = sorted(costs, key=costs.__getitem__, reverse=True)
        for position, number in enumerate(costliest):
            rank, rows = run.ranks[number], rows_of[number]
            if phase not in awaited and not _is_costly(run, rank, rows):
                break
            slow = slow_return(run, rank, rows) if position < _MOST_RANKS_EXAMINED else None
            if slow and slow.is_waiting:
                continue  # the rank that it waited for has the cause
            if slow:
                yield _slow_return(run, phase, rank, rows, slow)
            else:
                yield _finding(run, phase, rank, rows, ranks_of(rows_of))
            break


def _cost(run: Run, rank: Rank, rows: Rows) -> int:
    return int(active_lengths(run, rank, rows).sum())


def _is_costly(run: Run, rank: Rank, rows: Rows) -> bool:
    is_long = len(rank.steps) > 0 and _cost(run, rank, rows) >= _LEAST_COST_NS
    return is_long and _share(run, rank, rows) >= _LEAST_SHARE


def _share(run: Run, rank: Rank, rows: Rows) -> float:
    steps = rank.steps
    bounds = [*rows["start"][:1], *rows["end"][-1:], *steps["start"][:1], *steps["end"][-1:]]
    active = between(min(bounds), max(bounds)) - suspensions(run, rank)
    return _cost(run, rank, rows) / max(active.total, 1)


def _ended(run: Run, rank: Rank, phase: Phase) -> Rows:
    """One in which the rank hung or died is the verdict's to explain."""
    if not rank.has(PHASES):
        return PHASES.rows()
    rows = billed_phases(run, rank)
    ended: Rows = rows[(rows["kind"] == phase) & (rows["end"] != rank.process.last_seen)]
    return ended


def _finding(run: Run, phase: Phase, rank: Rank, rows: Rows, doers: tuple[int, ...]) -> Finding:
    share, cost = _share(run, rank, rows), _cost(run, rank, rows)
    longest = rows[active_lengths(run, rank, rows).argmax()]
    stack = run.stacks[longest["stack"]]
    idle = ranks_of(run.ranks.keys() - set(doers))
    summary = f"{counted(len(rows), phase.label)} took {duration(cost)}, {share:.0%} of the time"
    if idle:
        summary += f", while only {name_ranks(doers)} worked"
    stacks, evidence = [stack], []
    if stack:
        evidence.append(("begins at", *quote_stack(stack, rank)))
    active = Intervals.of(rows) - suspensions(run, rank)
    for line in costliest_lines(run, Window(rank, active))[:1]:
        if user_frame(line.stack) != user_frame(stack):
            stacks.insert(0, line.stack)
            evidence.append(
                (f"{duration(min(line.time, cost))} at", *quote_stack(line.stack, rank))
            )
    return Finding(
        Kind.PAUSE,
        capitalized(summary),
        known_step(longest["step"]),
        victims=idle,
        locations=locate(*({rank.number: each} for each in stacks)),
        evidence=tuple(columns(evidence)),
        advice=_ADVICE_FOR_SOME_RANKS if idle and phase is Phase.EVALUATION else _ADVICE[phase],
        _focus=Focus(int(longest["start"]), rank.number),
    )


def _slow_return(run: Run, phase: Phase, rank: Rank, rows: Rows, slow: SlowReturn) -> Finding:
    longest, stack = rows[active_lengths(run, rank, rows).argmax()], slow.stack
    followed = counted(len(rows), phase.label)
    if slow.phase_count < len(rows):
        followed = f"{slow.phase_count} of {followed}"
    is_habit = 2 * slow.phase_count > len(rows)
    return Finding(
        Kind.PAUSE,
        f"Training was slow to resume after {followed}, which cost "
        f"{duration(slow.total_ns)} on rank {rank.number}",
        known_step(longest["step"]),
        locations=locate({rank.number: stack}),
        evidence=tuple(columns([("at", *quote_stack(stack, rank))])),
        advice=_ADVICE_FOR_SLOW_RETURNS if is_habit else "",
        _focus=Focus(int(longest["start"]), rank.number),
    )
