"""The rank that the others keep waiting for, and where it spends the time."""

import re
from collections.abc import Iterator

import numpy as np

from rankscope.core.model.finding import Finding, Focus, Kind, known_step, locate, ranks_of
from rankscope.core.model.frames import Stack, user_frame
from rankscope.core.model.run import Rank, Run
from rankscope.core.model.tables import Rows
from rankscope.core.text import capitalized, columns, duration, name_ranks
from rankscope_flight_recorder.stragglers.episodes import Episode, episodes
from rankscope_flight_recorder.stragglers.lines import collections_between, time_by_line
from rankscope_flight_recorder.stragglers.step_times import StepTimes, step_times
from rankscope_flight_recorder.verdict import wording
from rankscope_flight_recorder.verdict.waiting.blocking import is_loading_data

_PEERS_COMPARED = 3
_MOST_REPORTED = 8
# Shares of an episode's steps.
_TOO_OFTEN_FOR_A_CHORE = 0.6
_TOO_OFTEN_FOR_A_LEADERS_CHORE = 0.3
_TOO_RARE_TO_TELL = 0.08
_CHORE = re.compile(r"save|checkpoint|ckpt|snapshot|eval|valid", re.IGNORECASE)


def analyze(run: Run) -> Iterator[Finding]:
    times = step_times(run)
    found = sorted(episodes(run, times), key=lambda one: -one.cost) if times else []
    slow = {episode.row for episode in found}
    for episode in found[:_MOST_REPORTED]:
        assert times
        peers = [index for index in episode.peers if index not in slow]
        if peers and (finding := _straggler(run, times, episode._replace(peers=peers))):
            yield finding


def _straggler(run: Run, times: StepTimes, episode: Episode) -> Finding | None:
    rank = times.ranks[episode.row]
    compared = [episode.row, *episode.peers[:_PEERS_COMPARED]]
    windows = [
        (times.ranks[one], int(times.start[one, episode.first]), int(times.end[one, episode.last]))
        for one in compared
    ]
    collections = [collections_between(*window) for window in windows]
    collecting = [float((spans["end"] - spans["start"]).sum()) for spans in collections]
    by_collector = collecting[0] - np.mean(collecting[1:]) > episode.cost / 2
    if by_collector:
        stack, extra = (
            _longest_collection(run, collections[0]),
            collecting[0] - float(np.mean(collecting[1:])),
        )
        where = "in the garbage collector"
    else:
        stack, extra = _costliest_line(run, windows, episode.cost)
        where = f"at {user_frame(stack)}" if stack else ""
    if not by_collector and _is_chore(times, episode, stack):
        return None
    count = episode.last - episode.first + 1
    step = known_step(times.steps[episode.first])
    unit = "stretch" if step is None else "step"
    since = "" if step is None else f" since step {step}"
    until = (
        f" until step {times.steps[episode.last]}"
        if since and episode.last + 2 < len(times.steps)
        else ""
    )
    evidence = [
        *columns(_per_step(times, episode, one, unit) for one in ([episode.row], episode.peers)),
        "",
        f"It was behind in {episode.is_slow.sum():,} of {count:,} "
        f"{unit}{'s' if since else 'es'}, which cost {duration(episode.cost)} in all.",
    ]
    if where:
        evidence.append(f"It spent {duration(extra / count)} a {unit} more than its peers {where}.")
        evidence += ["  " + source for source in wording.place(rank, stack)[1:] if source]
    return Finding(
        Kind.STRAGGLER,
        capitalized(
            f"the others keep waiting for rank {rank.number}{since}{until}, which costs "
            f"{episode.share:.0%} of the time{f': it is slow {where}' if where else ''}"
        ),
        step,
        (rank.number,),
        victims=ranks_of(times.ranks[one].number for one in episode.peers),
        locations=locate({rank.number: stack}),
        evidence=tuple(evidence),
        advice=_advice(bool(by_collector), stack),
        _focus=Focus(windows[0][1], rank.number),
    )


def _is_chore(times: StepTimes, episode: Episode, stack: Stack) -> bool:
    """Checkpoints, evaluation and logging hold the others up now and then, and are meant to."""
    rank, share = times.ranks[episode.row], episode.is_slow.mean()
    if not _TOO_RARE_TO_TELL <= share < _TOO_OFTEN_FOR_A_CHORE:
        return bool(share < _TOO_RARE_TO_TELL)
    span = slice(episode.first, episode.last + 1)
    issued = np.sort(rank.collectives["issued"])
    calls = np.searchsorted(issued, times.end[episode.row, span])
    calls -= np.searchsorted(issued, times.start[episode.row, span])
    # The job provides for it with a barrier or the like, which other steps lack.
    is_planned = np.median(calls[episode.is_slow]) > np.median(calls[~episode.is_slow])
    is_leader = rank.number == 0 or rank.process.device == 0
    return bool(
        is_planned
        or any(_CHORE.search(frame.function) for frame in stack)
        or (is_leader and share < _TOO_OFTEN_FOR_A_LEADERS_CHORE and not is_loading_data(stack))
    )


def _per_step(times: StepTimes, episode: Episode, indexes: list[int], unit: str) -> tuple[str, ...]:
    span = slice(episode.first, episode.last + 1)
    waiting = times.waiting[indexes, span].mean()
    work = (times.end[indexes, span] - times.start[indexes, span]).mean() - waiting
    ranks = name_ranks(times.ranks[one].number for one in indexes)
    return ranks, f"work {duration(work)}", f"waiting {duration(waiting)}", f"per {unit}"


def _costliest_line(
    run: Run, windows: list[tuple[Rank, int, int]], cost: float
) -> tuple[Stack, float]:
    """No line if the delay is spread over many, as on a slow host."""
    own, *peers = (time_by_line(run, *window) for window in windows)
    extra = {
        frame: line.time - sum(peer[frame].time for peer in peers if frame in peer) / len(peers)
        for frame, line in own.items()
    }
    frame = max(extra, key=lambda one: extra[one], default=None)
    return (own[frame].stack, extra[frame]) if frame and extra[frame] > cost / 4 else ((), 0.0)


def _longest_collection(run: Run, spans: Rows) -> Stack:
    return run.stacks[spans["stack"][np.argmax(spans["end"] - spans["start"])]]


def _advice(by_collector: bool, stack: Stack) -> str:
    if by_collector:
        return (
            "Call gc.freeze() after start-up, or gc.disable() and collect on all ranks at the "
            "same step."
        )
    if is_loading_data(stack):
        return (
            "It waits for its DataLoader: check its share of the data, its storage and its workers."
        )
    if stack:
        return "Even out that work between the ranks, or move it off the training loop."
    return "No single line stands out: compare its host, its device and the size of its batches."
