"""How each rank ended: its first failure, with what its launcher says of it."""

import dataclasses
import itertools
import re
from collections import defaultdict
from collections.abc import Sequence

from rankscope.core.inputs.error_messages import with_cause
from rankscope.core.model.causes import Cause
from rankscope.core.model.process import Ending, Fate, Quote
from rankscope.core.model.signals import (
    SIGABRT,
    SIGINT,
    SIGKILL,
    SIGTERM,
    signal_named,
)
from rankscope_flight_recorder.readers.logs.causes import merge_kernel_errors
from rankscope_flight_recorder.readers.logs.evidence import Evidence, Exit, Failure, Work
from rankscope_flight_recorder.readers.logs.identities import Identities
from rankscope_flight_recorder.readers.logs.lines import Line

_MOST_UNPLACED = 8
_MOST_COMPARED = 16
_CHILD_DIED = re.compile(
    r"(?:worker|process).{0,60}(?:abruptly|unexpectedly|is killed by signal: Killed)"
)


class Endings:
    """For logs from which consequences.py has taken what is no cause."""

    def __init__(
        self, logs: Sequence[Evidence], identities: Identities, timeouts: dict[int, Work]
    ) -> None:
        self._identities = identities
        self._timeouts = timeouts
        self._first_timeout = next(iter(timeouts.values()), None)
        self._stopped = {(log.file, *process) for log in logs for process in log.stopped}
        self._exits = [exit for log in logs for exit in log.exits]
        self._kills: dict[int | None, Exit] = {}
        for exit in self._exits:
            if exit.out_of_memory:
                self._kills.setdefault(exit.line.origin.pid, exit)
        self._lines_before_exit = {log.file: log.lines_before_exit for log in logs}
        failures = [failure for log in logs for failure in log.failures]
        self._failures = merge_kernel_errors(failures, identities)

        self.exits: dict[int, Exit] = {}
        for exit in sorted(self._exits, key=lambda exit: (exit.vague, exit.host is None)):
            if (rank := identities.rank_of(exit.line)) is not None:
                self.exits.setdefault(rank, exit)
        self._first: dict[int, Failure] = {}
        self._anonymous: list[Failure] = []
        raised = {
            failure.line.origin.rank: failure.line
            for failure in self._failures
            if failure.line.from_hook
        }
        for failure in self._failures:
            rank = None if failure.vague else identities.rank_of(failure.line)
            is_inferred = failure.line.origin.rank is None and rank is not None
            if (
                is_inferred
                and failure.signal
                and rank in raised
                and _precedes(failure.line, raised[rank])
            ):
                rank = None  # that rank was still alive later, so its node holds others too
            if rank is not None:
                if rank not in self._first or (self._first[rank].relays and not failure.relays):
                    self._first[rank] = failure
            elif not failure.vague and not self._is_echo(failure):
                self._anonymous.append(failure)
        self._unclear: set[int] = set()
        self._match_anonymous()

    def of_ranks(self) -> dict[int, Ending]:
        ranks = (self._first.keys() | self.exits.keys()) - self._unclear
        return {rank: self._ending(rank) for rank in sorted(ranks)}

    def unplaced(self) -> list[Ending]:
        distinct: dict[object, Failure] = {}
        for failure in self._anonymous:
            distinct.setdefault(_gist(failure), failure)
        endings = [_from_failure(failure) for failure in distinct.values()]
        placed = list(self.of_ranks().values())
        exits = [exit for exit in self._exits if self._identities.rank_of(exit.line) is None]
        signals = {ending.signal for ending in endings + placed}
        for exit in exits:
            ending = self._from_exit(exit)
            is_news = ending.signal is not None and ending.signal not in {
                *signals,
                SIGTERM,
                SIGABRT,
            }
            if is_news and (exit.out_of_memory or not exit.vague):
                endings.append(ending)
                signals.add(ending.signal)
        if not endings and not placed and not self._timeouts:
            endings = self._last_resort(exits)
        return endings[:_MOST_UNPLACED]

    def _last_resort(self, exits: list[Exit]) -> list[Ending]:
        """The most definite cause that a launcher or a shell gave. A bare status is none."""
        signals = [exit for exit in exits if exit.signal]
        signals.sort(key=lambda exit: (exit.signal == SIGTERM, exit.vague))
        errors = [failure for failure in self._failures if failure.vague and not failure.is_wrapper]
        if errors and (not signals or signals[0].vague):
            return [_from_failure(errors[0])]
        return [self._from_exit(exit) for exit in signals[:1]]

    def _is_echo(self, failure: Failure) -> bool:
        """A line with no rank that repeats, or follows from, what an earlier line has told."""
        if failure.of_watchdog:
            return bool(self._timeouts)
        if self._first_timeout and _precedes(self._first_timeout.line, failure.line):
            return True
        placed = list(itertools.islice(self._first.values(), _MOST_COMPARED))
        earlier = placed + self._anonymous[:_MOST_COMPARED]
        if failure.signal == SIGABRT and not failure.error_type:  # faulthandler's account of it
            return any(other.signal == SIGABRT or other.in_kernel for other in earlier)
        return any(_gist(other) == _gist(failure) for other in placed)

    def _match_anonymous(self) -> None:
        """Gives a failure with no rank to the ranks that exited in its way, if no other did."""
        silent: dict[int | None, list[int]] = defaultdict(list)
        for rank, exit in self.exits.items():
            if rank not in self._first and rank not in self._timeouts:
                silent[exit.signal].append(rank)
        for signal, ranks in silent.items():
            fitting = [failure for failure in self._anonymous if failure.signal == signal]
            kinds = {failure.is_of_a_victim or _gist(failure) for failure in fitting}
            if len(kinds) == 1 and (len(fitting) >= len(ranks) or kinds == {True}):
                self._first.update(dict.fromkeys(ranks, fitting[0]))
                self._anonymous = [other for other in self._anonymous if other.signal != signal]
            elif fitting:
                # Some of these ranks may only be victims, and nothing says which.
                self._unclear.update(ranks)

    def _ending(self, rank: int) -> Ending:
        failure, exit = self._first.get(rank), self.exits.get(rank)
        timeout = self._timeouts.get(rank)
        aborted = exit is not None and exit.signal == SIGABRT
        if timeout and failure and _precedes(timeout.line, failure.line):
            return _after_timeout(timeout, failure.signal)
        if failure:
            ending = _from_failure(failure)
            if exit and ending.signal is not None and ending.signal == exit.signal:
                return dataclasses.replace(ending, quotes=(*ending.quotes, exit.line.quote()))
            return self._with_the_kill_of_a_child(ending)
        assert exit
        # One rank's timeout takes the others down too, also those whose own lines are lost.
        cause = timeout or (self._first_timeout if aborted else None)
        if cause and exit.signal != SIGTERM:
            return _after_timeout(cause, exit.signal)
        return self._from_exit(exit)

    def _with_the_kill_of_a_child(self, ending: Ending) -> Ending:
        """A rank whose worker the kernel killed can only say that it died."""
        kill = self._kill_of(None)
        if not kill or not _CHILD_DIED.search(ending.message):
            return ending
        quotes = (*ending.quotes, kill.line.quote())
        return dataclasses.replace(ending, out_of_memory_kill=True, quotes=quotes)

    def _from_exit(self, exit: Exit) -> Ending:
        signal, quotes = exit.signal, [exit.line.quote()]
        if not signal and exit.code is not None:
            quotes[:0] = self._last_words(exit)
        pid = exit.line.origin.pid
        if signal == SIGKILL and (exit.line.file, exit.line.origin.node, pid) in self._stopped:
            signal = SIGTERM  # it ignored the launcher's first signal
        kill = self._kill_of(pid) if signal == SIGKILL else None
        if kill and kill.line.quote() not in quotes:
            quotes.append(kill.line.quote())
        ending = Ending(
            Fate.SIGNAL if signal else Fate.VANISHED if exit.code is None else Fate.EXITED,
            exit_code=None if signal else exit.code,
            signal=signal,
            out_of_memory_kill=kill is not None,
            quotes=tuple(quotes),
        )
        return with_cause(ending)

    def _kill_of(self, pid: int | None) -> Exit | None:
        if pid is None:
            return next(iter(self._kills.values()), None)
        return self._kills.get(pid) or self._kills.get(None)

    def _last_words(self, exit: Exit) -> list[Quote]:
        """A process that exits with no traceback has often printed why."""
        writers = (None, self._identities.rank_of(exit.line))
        lines = self._lines_before_exit[exit.line.file]
        return [line.quote() for line in lines if self._identities.rank_of(line) in writers]


def _precedes(first: Line, second: Line) -> bool:
    return first.file == second.file and first.number <= second.number


def _gist(failure: Failure) -> tuple[str, str, int | None]:
    """Equal for one failure on several ranks, whose numbers and addresses differ."""
    letters = "".join(filter(str.isalpha, failure.message[:120]))
    return failure.error_type, letters[:60], failure.signal


def _after_timeout(timeout: Work, signal: int | None) -> Ending:
    """Whatever a rank does after its collective timed out, it does with garbage."""
    return Ending(
        Fate.EXCEPTION,
        cause=Cause.LOST_PEER if timeout.has_error else Cause.TIMEOUT,
        stack=tuple(timeout.frames),
        signal=signal,
        error_type="DistBackendError",
        message=f"a collective timed out or failed: {timeout.line.quote().text}",
        quotes=(timeout.line.quote(),),
    )


def _from_failure(failure: Failure) -> Ending:
    signal = failure.signal or _stop_signal(failure)
    is_signal = signal is not None and (not failure.error_type or not failure.signal)
    ending = Ending(
        Fate.SIGNAL if is_signal else Fate.EXCEPTION,
        stack=tuple(failure.frames or failure.native_frames),
        signal=signal,
        error_type="" if is_signal else failure.error_type,
        message="" if is_signal else failure.message,
        quotes=tuple(failure.all_quotes()),
    )
    return (
        dataclasses.replace(ending, cause=Cause.LOST_PEER) if failure.relays else with_cause(ending)
    )


def _stop_signal(failure: Failure) -> int | None:
    """Some exceptions only say that the process, or its DataLoader, was told to stop."""
    if failure.error_type == "KeyboardInterrupt":
        return SIGINT
    _, _, worker_signal = failure.message.partition("is killed by signal: ")
    told_to_stop = failure.error_type.endswith(("SignalException", "SIGTERMException"))
    return SIGTERM if told_to_stop or signal_named(worker_signal) == SIGTERM else None
