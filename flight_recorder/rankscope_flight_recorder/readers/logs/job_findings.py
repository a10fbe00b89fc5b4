"""Findings on the whole job that only a log can give. None of them has a culprit."""

from collections.abc import Iterator

from rankscope.core.model.finding import Finding, Kind
from rankscope.core.model.outcome import Result, outcome_of
from rankscope.core.model.process import Capability
from rankscope.core.model.run import Run
from rankscope.core.text import duration, name_ranks, shortened
from rankscope_flight_recorder.readers.logs.facts import (
    NanStreak,
    NodeFailure,
    Silence,
    Stop,
    TeardownErrors,
    UnexplainedFailure,
)

_LONGEST_ERROR = 160


def analyze(run: Run) -> Iterator[Finding]:
    # A recording says more of its values than their log does.
    if not any(Capability.HEARTBEAT in rank.capabilities for rank in run):
        yield from map(_nan, run.facts.of(NanStreak))
    yield from map(_node_failure, run.facts.of(NodeFailure))
    yield from map(_teardown, run.facts.of(TeardownErrors))
    if outcome_of(run).result is Result.CUT_SHORT and not run.facts.of(Silence):
        for stop in run.facts.of(Stop):
            yield Finding(Kind.HINT, stop.reason, advice=stop.advice)


def last_resort(run: Run) -> Iterator[Finding]:
    """For a run in which no analyzer has found an error."""
    if silences := run.facts.of(Silence):
        yield _silence(silences[0])
    else:
        yield from map(_unexplained, run.facts.of(UnexplainedFailure))


def _nan(streak: NanStreak) -> Finding:
    verb = "turned NaN and stayed so" if streak.last_finite else "is NaN from its first report on"
    return Finding(
        Kind.NAN,
        f"The {streak.name} {verb}",
        streak.step,
        evidence=tuple(str(quote) for quote in (streak.last_finite, streak.first) if quote),
        advice="Resume from before that step with `rankscope run --sanitize nan` to get the rank "
        "and the line.",
    )


def _node_failure(failure: NodeFailure) -> Finding:
    node = f"Node {failure.host}" if failure.host else "A node"
    ranks = f", with {name_ranks(failure.ranks)}" if failure.ranks else ""
    advice = "Resume the job without that node, and tell the cluster's administrators."
    return Finding(
        Kind.CRASH,
        f"{node} failed{ranks}",
        evidence=(str(failure.quote),),
        advice=advice if failure.host else f"`sacct` or the scheduler's log names it. {advice}",
    )


def _teardown(errors: TeardownErrors) -> Finding:
    evidence = tuple(map(str, (errors.finish, *errors.quotes)))
    advice = "Call dist.barrier() and then dist.destroy_process_group() at the end of the script."
    if not errors.is_fatal:
        summary = "The job printed errors as it shut down, after its work was done"
        return Finding(Kind.HINT, summary, evidence=evidence, advice=advice)
    return Finding(
        Kind.CRASH,
        "The job failed after it had said that its work was done",
        suspects=errors.ranks,
        evidence=evidence,
        advice=f"Check that its last results were saved. {advice}",
    )


def _silence(silence: Silence) -> Finding:
    return Finding(
        Kind.HANG,
        f"The job printed nothing for {duration(silence.seconds * 1e9)}, until its time limit",
        silence.step,
        evidence=(
            *map(str, silence.quotes),
            f"Before that, steps were at most {duration(silence.longest_gap_s * 1e9)} apart.",
        ),
        advice="The log does not say which rank stopped. `rankscope run` will, the next time.",
    )


def _unexplained(failure: UnexplainedFailure) -> Finding:
    summary = "The job failed"
    if failure.status:
        summary += f" with exit status {failure.status}"
    if failure.error:
        summary += f": {shortened(failure.error.text, _LONGEST_ERROR)}"
    return Finding(
        Kind.CRASH,
        summary,
        evidence=tuple(map(str, failure.quotes)),
        advice="These are its last lines. If they do not say why, add the job's other logs.",
    )
