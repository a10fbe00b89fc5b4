"""How the job of a log ended, whatever the cause: finished, failed, cut short or unknown."""

import bisect
from collections.abc import Sequence

from rankscope.core.model.finding import ranks_of
from rankscope.core.model.outcome import Checked, Outcome, Result
from rankscope.core.model.process import Ending, Quote
from rankscope.core.model.run import Run
from rankscope.core.model.signals import REQUESTS_TO_STOP
from rankscope_flight_recorder.readers.logs.causes import fatal_failures, follows_a_stop
from rankscope_flight_recorder.readers.logs.consequences import EndOfJob
from rankscope_flight_recorder.readers.logs.dialects.rules import Says
from rankscope_flight_recorder.readers.logs.evidence import Event, Evidence
from rankscope_flight_recorder.readers.logs.facts import (
    NodeFailure,
    Silence,
    Stop,
    TeardownErrors,
    UnexplainedFailure,
)
from rankscope_flight_recorder.readers.logs.identities import Identities
from rankscope_flight_recorder.readers.logs.last_lines import (
    FINISH,
    reads_as_an_error,
    shows_work,
    status_in,
)
from rankscope_flight_recorder.readers.logs.lines import Line, Part
from rankscope_flight_recorder.readers.logs.progress import is_at_the_end, step_in
from rankscope_flight_recorder.readers.logs.stamps import stamp_of

_HOUR_S = 3600
_SHORTEST_SILENCE_S = _HOUR_S  # an evaluation or a checkpoint may take nearly so long
_SILENCE_IN_GAPS = 10
_FURTHEST_TIME_ZONE_S = 15 * _HOUR_S
_MOST_QUOTES = 3
_CHECKED = ("the errors, timeouts and exits in the log",)
_TIME_LIMIT = "The job reached its time limit"


def add_outcome(
    logs: Sequence[Evidence],
    end: EndOfJob,
    endings: Sequence[Ending],
    identities: Identities,
    run: Run,
) -> None:
    streaks = [log.nan for log in logs if log.nan]
    facts: list[object] = [min(streaks, key=lambda streak: streak.step or 0)] if streaks else []
    if end.finish and (end.teardown_errors or end.teardown_exits):
        facts.append(_teardown_errors(end, end.finish, identities))
    if end.stop:
        rule = end.stop.rule
        facts.append(Stop(rule.reason or _TIME_LIMIT, rule.advice, end.stop.line.quote()))
        if rule.says is Says.TIME_LIMIT and (silence := _silence(logs, end.stop)):
            facts.append(silence)
    if end.node_failure:
        quote, host = end.node_failure.line.quote(), end.node_failure.host
        there = [rank.number for rank in run if host and rank.process.host == host]
        facts += [NodeFailure(host, ranks_of(there), quote), Outcome(Result.FAILED, quote)]
    elif end.teardown_exits:
        facts.append(Outcome(Result.FAILED, end.teardown_exits[0].line.quote()))
    elif failure := _failure(logs, end, endings):
        facts += [failure, Outcome(Result.FAILED, failure.quotes[-1])]
    else:
        facts.append(_outcome_with_no_failure(logs, end, endings))
    facts.append(
        Checked((*_CHECKED, "NaN losses") if any(log.last_step for log in logs) else _CHECKED)
    )
    for fact in facts:
        run.facts.add(fact)


def first_error(log: Evidence, parts: Sequence[Part]) -> list[Quote | None]:
    """For each part of a log. What a process says comes before what its launcher says."""
    errors: list[Quote | None] = [None] * len(parts)
    quotes = [
        failure.all_quotes()[0]._replace(line=failure.line.number)
        for failure in fatal_failures(log)
        if failure.signal or not follows_a_stop(failure)
    ]
    quotes += [work.line.quote() for work in log.works[: len(parts) * 100]]
    quotes += [event.line.quote() for event in log.events_that_say(Says.NODE_FAILED)]
    failed = [exit for exit in log.exits if exit.code != 0 and exit.signal not in REQUESTS_TO_STOP]
    quotes += [exit.line.quote() for exit in failed[: len(parts) * 100]]
    for quote in quotes:
        index = bisect.bisect_left(parts, quote.line, key=lambda part: part.last)
        errors[index] = errors[index] or quote
    return errors


def _teardown_errors(end: EndOfJob, finish: Event, identities: Identities) -> TeardownErrors:
    lines = [*end.teardown_errors[:_MOST_QUOTES], *(exit.line for exit in end.teardown_exits[:1])]
    ranks = (identities.rank_of(exit.line) for exit in end.teardown_exits)
    return TeardownErrors(
        finish.line.quote(),
        tuple(line.quote() for line in lines),
        ranks_of(rank for rank in ranks if rank is not None),
        is_fatal=bool(end.teardown_exits),
    )


def _silence(logs: Sequence[Evidence], limit: Event) -> Silence | None:
    paces, ended = [log.pace for log in logs if log.pace], stamp_of(limit.line.start)
    if not paces or not ended:
        return None
    pace = min(paces, key=lambda pace: ended.seconds_since(pace.last_stamp))
    seconds = ended.seconds_since(pace.last_stamp)
    if seconds < max(_SHORTEST_SILENCE_S, _SILENCE_IN_GAPS * pace.longest_gap_s):
        return None
    # The job's clock may be in another time zone than the scheduler's. It then seems to fall
    # silent a whole number of half hours before the end, and at most one pause more.
    pause = pace.longest_gap_s + 60
    may_be_the_zone = (
        seconds < _FURTHEST_TIME_ZONE_S and (seconds + 60) % (_HOUR_S / 2) < pause + 60
    )
    if may_be_the_zone and not _has_the_schedulers_clock(logs, limit):
        return None
    step = step_in(pace.last_line.text)
    return Silence(seconds, pace.longest_gap_s, step, (pace.last_line, limit.line.quote()))


def _has_the_schedulers_clock(logs: Sequence[Evidence], limit: Event) -> bool:
    """Whether a launcher inside the job was stopped at the time that the scheduler gives."""
    ended = stamp_of(limit.line.start)
    stops = [event for log in logs for event in log.events_that_say(Says.STOPPED)]
    stamps = filter(None, (stamp_of(event.line.start) for event in stops))
    return bool(ended and any(abs(stamp.seconds_since(ended)) < 600 for stamp in stamps))


def _failure(
    logs: Sequence[Evidence], end: EndOfJob, endings: Sequence[Ending]
) -> UnexplainedFailure | None:
    """The lines that show a failure, with the one that shows it best at the end."""
    failed = [ending for ending in endings if not ending.cause.is_request]
    if failed:
        ending = min(failed, key=lambda ending: ending.cause.is_cut_off)
        return UnexplainedFailure(ending.exit_code, None, ending.quotes)
    for log in logs:
        if log.works:
            return UnexplainedFailure(None, None, (log.works[0].line.quote(),))
    for log in logs:
        exits = [exit for exit in log.exits if exit.signal not in REQUESTS_TO_STOP]
        # A launcher that is told to stop exits with a status of its own.
        if exits and not _was_stopped_before(end, endings, exits[0].line):
            return _with_last_lines(log.lines_before_exit, exits[0].line, exits[0].code)
    wrappers = [failure for log in logs for failure in log.failures if failure.is_wrapper]
    if wrappers and not end.stop:
        return UnexplainedFailure(None, wrappers[0].all_quotes()[0], (wrappers[0].all_quotes()[0],))
    return None if end.stop or endings else _failure_in_last_lines(logs, end)


def _was_stopped_before(end: EndOfJob, endings: Sequence[Ending], exit: Line) -> bool:
    stops = [end.stop.line.quote()] if end.stop else []
    stops += [ending.quotes[0] for ending in endings]
    return any(stop.file != exit.file or stop.line < exit.number for stop in stops)


def _with_last_lines(lines: Sequence[Line], report: Line, status: int | None) -> UnexplainedFailure:
    error = next((line for line in reversed([*lines]) if reads_as_an_error(line)), None)
    quotes = [line.quote() for line in lines if line is not report] + [report.quote()]
    return UnexplainedFailure(status, error.quote() if error else None, tuple(quotes))


def _failure_in_last_lines(logs: Sequence[Evidence], end: EndOfJob) -> UnexplainedFailure | None:
    """No launcher has spoken, so only the very end of a log can tell."""
    has_steps = any(log.last_step for log in logs)
    for log in logs:
        for line in reversed(log.last_lines):
            if status := status_in(line):
                return _with_last_lines(log.last_lines, line, status)
            if status == 0 or shows_work(line):
                break
        # Where stderr is a file by itself, its last line may be a harmless one from the start.
        if end.finish or (has_steps and not log.last_step):
            continue
        texts = [line.text for line in log.last_lines]
        for line in reversed(log.last_lines[-2:]):
            # One that was printed before, and is followed by more, did not end the job.
            if reads_as_an_error(line) and (line.text == texts[-1] or texts.count(line.text) == 1):
                return _with_last_lines(log.last_lines, line, None)
            if status_in(line) == 0 or shows_work(line):
                break
    return None


def _outcome_with_no_failure(
    logs: Sequence[Evidence], end: EndOfJob, endings: Sequence[Ending]
) -> Outcome:
    if end.stop:
        return Outcome(Result.CUT_SHORT, end.stop.line.quote())
    if endings:
        return Outcome(Result.CUT_SHORT, endings[0].quotes[-1])
    if end.finish:
        return Outcome(Result.FINISHED, end.finish.line.quote())
    steps = [log.last_step for log in logs if log.last_step]
    progress = [is_at_the_end(step.text) for step in steps]
    # A job's script prints its closing words whatever happened to the job.
    if False not in progress:
        for line in (line for log in logs for line in reversed(log.last_lines)):
            if status_in(line) == 0 or FINISH.search(line.text):
                return Outcome(Result.FINISHED, line.quote())
        if True in progress:
            return Outcome(Result.FINISHED, steps[progress.index(True)].quote())
    last_lines = [line for log in logs for line in log.last_lines] or steps
    return Outcome(Result.UNKNOWN, last_lines[-1].quote() if last_lines else None)
