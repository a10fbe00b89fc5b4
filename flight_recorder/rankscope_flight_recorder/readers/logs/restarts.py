"""Finds where one run ends and the next begins, in a file to which several were appended."""

import bisect
from dataclasses import dataclass, field

from rankscope_flight_recorder.readers.logs.causes import fatal_failures, follows_a_stop
from rankscope_flight_recorder.readers.logs.dialects.rules import Says, Trait
from rankscope_flight_recorder.readers.logs.evidence import Event, Evidence, Exit, Failure, Work
from rankscope_flight_recorder.readers.logs.lines import Line
from rankscope_flight_recorder.readers.logs.stamps import Stamp, stamp_of

SECONDS_APART = 7200
"""No rank of a failed job lives so much longer than the others."""
_STEPS_OF_A_NEW_RUN = 5

_Entry = Event | Exit | Failure | Work | Line
"""A bare line is one of progress."""


@dataclass
class _RunSoFar:
    last_report: int = 0
    """The last line that told of its end. 0 while it goes on."""
    nodes: set[str] = field(default_factory=set)
    marks: set[object] = field(default_factory=set)
    last_marked: int = 0
    is_summed_up: bool = False
    failed_ranks: set[int | None] = field(default_factory=set)
    failed_at: Stamp | None = None
    last_word: Event | Exit | None = None
    steps_after_last_word: int = 0


def last_lines_of_runs(log: Evidence) -> list[int]:
    """Of every run but the last."""
    if not log.events and not log.exits:
        return []  # only a launcher ends a run
    entries: list[_Entry] = [*log.events, *log.exits, *fatal_failures(log), *log.works, *log.steps]
    entries.sort(key=lambda entry: _line_of(entry).number)
    splitter = _Splitter(log)
    for entry in entries:
        splitter.take(entry)
    return splitter.cuts


def _line_of(entry: _Entry) -> Line:
    return entry if isinstance(entry, Line) else entry.line


class _Splitter:
    def __init__(self, log: Evidence) -> None:
        self.cuts: list[int] = []
        self._run = _RunSoFar()
        self._summaries = [exit for exit in log.exits if Trait.ONCE_PER_RANK in exit.traits]

    def take(self, entry: _Entry) -> None:
        if isinstance(entry, Line):
            self._step(entry)
        elif isinstance(entry, Event):
            self._event(entry)
        else:
            self._trouble(entry)

    def _cut(self, last_line: int) -> None:
        if last_line > max(self.cuts, default=0):
            self.cuts.append(last_line)
        self._run = _RunSoFar()

    def _event(self, event: Event) -> None:
        line, run = event.line, self._run
        if event.rule.says is Says.LAUNCH:
            # A node that is slow to start may do so after another has failed.
            is_another_node = (
                line.origin.node and any(run.nodes) and line.origin.node not in run.nodes
            )
            if run.last_report and not is_another_node:
                self._cut(max(line.number - 1, run.last_report))
        elif event.rule.says is not Says.STARTED:
            run.last_report = line.number
            if Trait.LAST_WORD in event.rule.traits:
                run.last_word, run.steps_after_last_word = event, 0
        self._run.nodes.add(line.origin.node)

    def _step(self, line: Line) -> None:
        run = self._run
        stamp = stamp_of(line.start)
        is_older = stamp and run.failed_at and stamp.seconds_since(run.failed_at) <= 0
        if run.last_word and not is_older:  # stdout may have been pasted after stderr
            run.steps_after_last_word += 1
            if run.steps_after_last_word == _STEPS_OF_A_NEW_RUN:
                self._cut(run.last_report)

    def _trouble(self, entry: Exit | Failure | Work) -> None:
        line, stamp = entry.line, stamp_of(entry.line.start)
        if isinstance(entry, Exit):
            self._check_mark(entry, stamp)
        elif isinstance(entry, Failure) and self._is_of_a_new_run(entry):
            self._cut(self._run.last_report)
        run = self._run
        run.last_report, run.failed_at = line.number, stamp or run.failed_at
        run.nodes.add(line.origin.node)
        if isinstance(entry, Exit) and Trait.LAST_WORD in entry.traits:
            run.last_word, run.steps_after_last_word = entry, 0
        if not isinstance(entry, Work):
            run.failed_ranks.add(line.origin.rank)

    def _check_mark(self, exit: Exit, stamp: Stamp | None) -> None:
        run, in_summary = self._run, Trait.ONCE_PER_RANK in exit.traits
        if exit.attempt_mark is None:
            return
        is_late = stamp and run.failed_at and stamp.seconds_since(run.failed_at) > SECONDS_APART
        # A launcher ends with its summary. What follows is another node's or another run's,
        # and only the ranks in the next summary tell which.
        if run.is_summed_up and not in_summary and not is_late:
            return
        if exit.attempt_mark in run.marks or (is_late and run.marks):
            self._cut(run.last_marked)
        self._run.marks.add(exit.attempt_mark)
        self._run.last_marked, self._run.is_summed_up = exit.line.number, in_summary

    def _is_of_a_new_run(self, failure: Failure) -> bool:
        """Whether it is an error of its own that no process of the run so far could have raised."""
        run, origin = self._run, failure.line.origin
        if not run.last_word or failure.vague or failure.is_of_a_victim or not failure.frames:
            return False
        if failure.line.number == run.last_word.line.number:
            return False  # the launcher's own record of it
        if isinstance(run.last_word, Event):
            return not follows_a_stop(failure)
        if origin.rank is not None:
            return origin.rank in run.failed_ranks and origin.node == run.last_word.line.origin.node
        later = bisect.bisect(
            self._summaries, failure.line.number, key=lambda exit: exit.line.number
        )
        of_another_node = any(
            exit.attempt_mark not in run.marks for exit in self._summaries[later : later + 1]
        )
        return origin.node == run.last_word.line.origin.node and not of_another_node
