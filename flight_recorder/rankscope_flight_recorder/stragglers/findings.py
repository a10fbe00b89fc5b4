"""The ranks that the others keep waiting for, judged by what the job would gain without that."""

from collections.abc import Iterable, Iterator

import numpy as np

from rankscope.core.model.finding import Finding, Focus, Kind, known_step, locate, ranks_of
from rankscope.core.model.run import Run
from rankscope.core.model.tables import UNKNOWN
from rankscope.core.quoting import quote_stack
from rankscope.core.text import columns, duration, name_ranks
from rankscope.core.timing.arrivals import arrivals
from rankscope.core.timing.replay import Speedup, replay
from rankscope.core.timing.step_times import StepTimes, step_times
from rankscope_flight_recorder.stragglers.causes import Cause, cause_of
from rankscope_flight_recorder.stragglers.episodes import (
    LEAST_COST_NS,
    LEAST_SHARE,
    Episode,
    episodes,
)
from rankscope_flight_recorder.stragglers.screening import may_have_stragglers

_MOST_RANKS = 64
_MOST_FINDINGS = 4


def analyze(run: Run) -> Iterator[Finding]:
    times = step_times(run) if may_have_stragglers(run) else None
    if times is None:
        return
    suspected = sorted(episodes(run, times), key=lambda episode: -episode.delay)
    gain_from_all = _gain(run, times, suspected)
    if gain_from_all < LEAST_COST_NS:
        return
    slow_rows = {episode.row for episode in suspected}
    by_cause: dict[str, tuple[Cause, list[Episode]]] = {}
    for episode in suspected[:_MOST_RANKS]:
        if peers := [peer for peer in episode.peers if peer not in slow_rows]:
            compared = episode._replace(peers=peers)
            cause = cause_of(run, times, compared)
            by_cause.setdefault(cause.text, (cause, []))[1].append(compared)
    for cause, alike in list(by_cause.values())[:_MOST_FINDINGS]:
        # One slow rank can hide another, so each is judged as if the others had been fixed.
        rows = {episode.row for episode in alike}
        others = [episode for episode in suspected if episode.row not in rows]
        cost = gain_from_all - _gain(run, times, others)
        steps = np.unique(np.concatenate([episode.columns for episode in alike]))
        share = min(cost / times.lengths[alike[0].row, steps].sum(), 1)
        if cost >= LEAST_COST_NS and share >= LEAST_SHARE:
            yield _straggler(run, times, alike, cause, cost, share)


def _gain(run: Run, times: StepTimes, fixed: Iterable[Episode]) -> float:
    speedups = {}
    for episode in fixed:
        removed = np.zeros(len(times.steps))
        removed[episode.columns] = episode.excess.clip(0)
        speedups[episode.row] = Speedup(removed, episode.peers if episode.has_replicas else ())
    return replay(run, times, speedups)


def _straggler(
    run: Run, times: StepTimes, alike: list[Episode], cause: Cause, cost: float, share: float
) -> Finding:
    episode, rank = alike[0], times.ranks[alike[0].row]
    slow = ranks_of(times.ranks[each.row].number for each in alike)
    first, last = int(episode.columns[0]), int(episode.columns[-1])
    step = known_step(times.steps[first])
    unit, units = ("stretch", "stretches") if step is None else ("step", "steps")
    when = "" if step is None else f" since step {step}"
    # A delay that comes back in every n-th step has not ended n steps before the record does.
    if when and times.is_ordinary[last:].sum() > 2 + np.diff(episode.slow_columns).max():
        when += f" until step {times.steps[last]}"
    why = f": {cause.text}" if cause.text else ""
    if why and len(slow) > 1:
        why = f". As for rank {rank.number}, {cause.text}"
    sides = ([each.row for each in alike], episode.peers)
    quotes = [quote_stack(stack, rank) for stack in cause.stacks]
    evidence = [
        *columns(_per_step(times, episode, rows, unit) for rows in sides),
        "",
        f"Rank {rank.number} was behind in {episode.is_slow.sum():,} of {len(episode.columns):,} "
        f"{units}, which cost the job {duration(cost)}.",
        *filter(None, [cause.evidence]),
        *("  " + line for line in columns(quote for quote in quotes if quote.source)),
    ]
    is_sure = _sees_all_waits(run, times, episode)
    if not is_sure:
        evidence.append("Some of its calls were not timed, so it may have waited in them.")
    return Finding(
        Kind.STRAGGLER,
        f"The others keep waiting for {name_ranks(slow)}{when}, which costs {share:.0%} of the "
        f"time{why}",
        step,
        culprits=slow if is_sure else (),
        suspects=() if is_sure else slow,
        victims=ranks_of(times.ranks[peer].number for peer in episode.peers),
        locations=locate(*(dict.fromkeys(slow, stack) for stack in cause.stacks)),
        evidence=tuple(evidence),
        advice=cause.advice,
        _focus=Focus(int(times.start[episode.row, first]), rank.number),
    )


def _sees_all_waits(run: Run, times: StepTimes, episode: Episode) -> bool:
    """A wait for a rank that left no dump, in a call with no end, would pass for work."""
    if not run.missing_ranks:
        return True
    rank, events = times.ranks[episode.row], times.timeline(run, episode.row)
    rows = events.row[np.isin(events.column, episode.slow_columns) & (events.row != UNKNOWN)]
    untimed = rows[rank.collectives["end"][rows] == UNKNOWN]
    groups = np.unique(rank.collectives["group"][untimed]).tolist()
    lacks_members = any(set(run.groups[group].members) - run.ranks.keys() for group in groups)
    return not lacks_members and (arrivals(run)[rank.number]["lead"][untimed] != UNKNOWN).all()


def _per_step(times: StepTimes, episode: Episode, rows: list[int], unit: str) -> tuple[str, ...]:
    work, waiting = (part[rows][:, episode.columns].mean() for part in (times.work, times.waiting))
    ranks = name_ranks(times.ranks[row].number for row in rows)
    return ranks, f"work {duration(work)}", f"waiting {duration(waiting)}", f"per {unit}"
