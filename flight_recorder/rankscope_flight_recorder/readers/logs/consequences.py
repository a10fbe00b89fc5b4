"""Takes out of the logs what only follows from the way that the whole job ended.

A job that is stopped, loses a node, or has done its work, prints errors as it goes down.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from rankscope.core.model.signals import FAULTS, SIGTERM
from rankscope_flight_recorder.readers.logs.causes import fatal_failures, follows_a_stop
from rankscope_flight_recorder.readers.logs.dialects.rules import Says, Trait
from rankscope_flight_recorder.readers.logs.evidence import Event, Evidence, Exit, Failure
from rankscope_flight_recorder.readers.logs.lines import Line

_STEPS_OF_A_LIVE_JOB = 5
_TEARDOWN_CALLS = ("destroy_process_group", "barrier", "__del__", "_exitfunc", "_exit_function")


class EndOfJob(NamedTuple):
    finish: Event | None
    stop: Event | None
    node_failure: Event | None = None
    teardown_errors: Sequence[Line] = ()
    teardown_exits: Sequence[Exit] = ()


def without_consequences(logs: list[Evidence]) -> tuple[list[Evidence], EndOfJob]:
    logs = [_what_was_fatal(log) for log in logs]
    finishes = filter(None, map(_finish, logs))
    end = EndOfJob(next(finishes, None), _stop(logs))
    node_failure = _node_failure(logs)
    if node_failure and all(follows_a_stop(failure) for log in logs for failure in log.failures):
        return list(map(_cleared, logs)), end._replace(node_failure=node_failure)
    if end.stop and Trait.LAST_WORD in end.stop.rule.traits:
        logs = [_up_to_the_stop(log, end.stop.line) for log in logs]
    if end.finish and all(_has_only_teardown_errors(log, end.finish.line) for log in logs):
        errors = [work.line for log in logs for work in log.works]
        errors += [
            failure.line for log in logs for failure in log.failures if not failure.is_wrapper
        ]
        exits = [exit for log in logs for exit in log.exits if _is_a_failure(exit)]
        return list(map(_cleared, logs)), end._replace(teardown_errors=errors, teardown_exits=exits)
    return logs, end


def _what_was_fatal(log: Evidence) -> Evidence:
    failures = fatal_failures(log)
    has_raised = any(not failure.vague and not failure.is_of_a_victim for failure in failures)
    exits = [
        exit
        for exit in log.exits
        if exit.code != 0
        and not (has_raised and Trait.FOLLOW_UP in exit.traits)
        and not (exit.vague and _went_on(log, exit.line) and Trait.LAST_WORD not in exit.traits)
    ]
    if not exits and (success := _success(log)):
        failures = [failure for failure in failures if failure.line.number > success.line.number]
    survived = set(log.failures) - set(failures)
    last_survived = max(
        (failure.quotes[-1].line for failure in survived if failure.quotes), default=0
    )
    last_lines = [line for line in log.last_lines if line.number > last_survived]
    return dataclasses.replace(log, failures=failures, exits=exits, last_lines=last_lines)


def _went_on(log: Evidence, line: Line) -> bool:
    return log.steps_after(line) >= _STEPS_OF_A_LIVE_JOB


def _success(log: Evidence) -> Event | None:
    """A launcher's word that all of its processes exited with status 0."""
    successes = log.events_that_say(Says.SUCCEEDED)
    started = {event.pid for event in log.events_that_say(Says.STARTED)}
    succeeded = {event.pid for event in successes}
    return successes[-1] if successes and (None in succeeded or started <= succeeded) else None


def _finish(log: Evidence) -> Event | None:
    """The first of the lines that say so, with no further work after it."""
    said = [event for event in log.events_that_say(Says.FINISHED) if not _went_on(log, event.line)]
    return said[0] if said else _success(log)


def _stop(logs: list[Evidence]) -> Event | None:
    stops = [
        event
        for log in logs
        for event in log.events_that_say(Says.STOPPED, Says.TIME_LIMIT)
        if not _went_on(log, event.line)
    ]
    # The scheduler knows more than the launcher that it signalled.
    return min(stops, key=lambda event: Trait.LAST_WORD not in event.rule.traits, default=None)


def _node_failure(logs: list[Evidence]) -> Event | None:
    reports = [
        event
        for log in logs
        for event in log.events_that_say(Says.NODE_FAILED)
        if not _went_on(log, event.line)
    ]
    return min(reports, key=lambda event: event.host is None, default=None)


def _cleared(log: Evidence) -> Evidence:
    return dataclasses.replace(log, works=[], counters=[], failures=[], exits=[])


def _is_after(line: Line, moment: Line) -> bool:
    """Of the lines of another file, the order is not known."""
    return line.file != moment.file or line.number > moment.number


def _up_to_the_stop(log: Evidence, stop: Line) -> Evidence:
    if log.file != stop.file:
        # A fault in another file may well have come first. A broken connection has not.
        failures = [
            failure for failure in log.failures if failure.signal or not follows_a_stop(failure)
        ]
        return dataclasses.replace(log, failures=failures)
    failures = [
        failure
        for failure in log.failures
        if not (_is_after(failure.line, stop) and follows_a_stop(failure))
    ]
    exits = [exit for exit in log.exits if exit.out_of_memory or not _is_after(exit.line, stop)]
    return dataclasses.replace(log, failures=failures, exits=exits)


def _has_only_teardown_errors(log: Evidence, finish: Line) -> bool:
    """A timeout is none: a rank that waits for minutes after the others are done is stuck."""
    entries = [entry.line for entries in (log.works, log.failures, log.exits) for entry in entries]
    is_explained = bool(log.works) or any(not failure.is_wrapper for failure in log.failures)
    return (
        all(_is_after(line, finish) for line in entries)
        and all(work.has_error for work in log.works)
        and (bool(log.works) or not log.counters)
        and all(map(_is_of_the_teardown, log.failures))
        and all(
            exit.signal in (*FAULTS, SIGTERM)
            or exit.code is None
            or (is_explained and not exit.signal)
            for exit in log.exits
        )
    )


def _is_of_the_teardown(failure: Failure) -> bool:
    if failure.of_watchdog or failure.in_kernel or failure.relays:
        return False
    functions = {frame.function for frame in failure.frames if not frame.native}
    if failure.signal and not functions:
        return True
    if failure.vague:
        return failure.is_wrapper or failure.is_of_a_victim
    in_libraries = (
        not any(frame.is_user_code for frame in failure.frames) and not failure.is_of_a_victim
    )
    return (in_libraries or not functions.isdisjoint(_TEARDOWN_CALLS)) and follows_a_stop(failure)


def _is_a_failure(exit: Exit) -> bool:
    return exit.code is not None and exit.signal != SIGTERM
