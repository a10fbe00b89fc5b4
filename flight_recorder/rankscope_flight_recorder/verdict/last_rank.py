"""A rank that is still there after all its peers have finished. Long work there is no fault."""

from collections.abc import Iterator

from rankscope.core.model.finding import Finding, Kind, known_step, locate
from rankscope.core.model.kernel_waits import Blocker
from rankscope.core.model.process import Fate
from rankscope.core.model.run import Rank, Run
from rankscope.core.text import duration
from rankscope_flight_recorder.notes import StacksRefused
from rankscope_flight_recorder.verdict.job_state import JobState, job_state
from rankscope_flight_recorder.verdict.standing.activity import end_of
from rankscope_flight_recorder.verdict.standing.positions import hang_after_ns

_MOST_FRAMES = 16


def is_left_behind(state: JobState, rank: Rank) -> bool:
    """Some ranks have exited, none has failed by itself, and this one waits for none."""
    positions = state.positions.values()
    is_there = rank.ending.fate is Fate.RUNNING or rank.ending.cause.is_request
    return is_there and not state.waits and any(position.has_exited for position in positions)


def analyze(run: Run) -> Iterator[Finding]:
    state = job_state(run)
    for rank in run if any(position.has_exited for position in state.positions.values()) else ():
        main = rank.main_thread
        if main is None or main.since <= 0 or not is_left_behind(state, rank):
            continue
        still_for = end_of(rank) - main.since
        is_running = main.kernel_wait is not None and main.kernel_wait.blocker is Blocker.NOTHING
        if still_for < hang_after_ns(run) or is_running:
            continue
        yield Finding(
            Kind.HINT,
            f"Rank {rank.number} is left alone, and has not moved for {duration(still_for)}",
            known_step(rank.process.step),
            locations=locate({rank.number: main.stack}),
            evidence=(
                *(f"  {frame}" for frame in main.stack[:_MOST_FRAMES]),
                *(note.problem for note in rank.notes_of(StacksRefused)[:1]),
            ),
            advice="If it is not at work there, it hangs. Free a DDP model before "
            "destroy_process_group, and stop your threads and workers.",
        )
