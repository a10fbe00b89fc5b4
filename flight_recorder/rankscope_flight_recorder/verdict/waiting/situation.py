"""Sorts the waits of a run into those that have gone on too long, and what is at their root."""

import functools
from collections.abc import Iterable
from dataclasses import replace

from rankscope.core.capture.settings import DEFAULT_HANG_AFTER
from rankscope.core.model.frames import user_frame
from rankscope.core.model.process import Fate
from rankscope.core.model.run import Rank, Run
from rankscope.core.timing.alignment import alignment
from rankscope_flight_recorder.verdict.crashes.symptoms import has_failed, lost_its_peers
from rankscope_flight_recorder.verdict.waiting.attendance import Attendance, Register
from rankscope_flight_recorder.verdict.waiting.blocking import Doing, doing, main_stack
from rankscope_flight_recorder.verdict.waiting.cut_off import cut_off_ranks
from rankscope_flight_recorder.verdict.waiting.graph import Knot, WaitGraph
from rankscope_flight_recorder.verdict.waiting.waits import Wait, all_waits, end_of

_LONG_BEFORE_A_KILL_NS = 10 * 10**9
_PROVEN_AFTER_NS = 10**9  # the dumps of a live job are not read at the same instant
_STALE_AFTER_NS = 8 * 10**9


def hang_after_ns(run: Run) -> int:
    return run.hang_after_ns or int(DEFAULT_HANG_AFTER * 1e9)


def situation_of(run: Run) -> "Situation":
    return run.once(Situation)


def _frozen_ranks(run: Run) -> set[int]:
    """They live, but their heartbeat has stopped while those on the same host go on."""
    living = [
        rank
        for rank in run
        if (rank.ending.fate is Fate.RUNNING or rank.ending.stopped_by_us)
        and rank.main_thread  # so its sampler did run
    ]
    newest: dict[str | None, int] = {}
    for rank in living:
        newest[rank.process.clock] = max(newest.get(rank.process.clock, 0), end_of(rank))
    return {
        one.number for one in living if newest[one.process.clock] - end_of(one) > _STALE_AFTER_NS
    }


class Situation:
    def __init__(self, run: Run) -> None:
        self.run = run
        register = Register(run)
        self.cut_off = cut_off_ranks(register)
        self.frozen = _frozen_ranks(run)
        # A record that stops early shows a wait that may long be over.
        waits = {
            number: own
            for number, own in all_waits(register, self.cut_off).items()
            if not self.is_stale(run.ranks[number]) and number not in self.frozen
        }
        self.overtaken = {
            number: own[0] for number, own in waits.items() if own[0].attendance.finished_by_most
        }
        self.waits = {number: own for number, own in waits.items() if number not in self.overtaken}
        if halted := self.overtaken.keys() | self.frozen:
            self._await_the_halted(halted)
        self.graph = WaitGraph(self.waits)
        self.overdue = {
            number for number, own in self.waits.items() if any(map(self.is_overdue, own))
        }

    def _await_the_halted(self, halted: set[int]) -> None:
        """They may have issued the open collectives, but will never take part in them."""

        @functools.cache
        def awaiting(attendance: Attendance, group: int) -> Attendance:
            stopped = halted.intersection(self.run.groups[group].members)
            return replace(attendance, queued=attendance.queued | (stopped - attendance.absent))

        for own in self.waits.values():
            own[:] = [
                replace(wait, attendance=awaiting(wait.attendance, wait.group))
                if wait.group is not None and not wait.what.startswith(("send", "recv"))
                else wait
                for wait in own
            ]

    def timed_out(self, number: int) -> bool:
        """One that hid its error may also have lost its connection to a rank that ended."""
        ending = self.run.ranks[number].ending
        is_said = "time" in ending.message[:300].lower()
        return number in self.cut_off and (is_said or not lost_its_peers(ending))

    def is_overdue(self, wait: Wait) -> bool:
        return wait.failed or self.run.follows_failure or self.is_long(wait)

    def is_long(self, wait: Wait) -> bool:
        limit = hang_after_ns(self.run)
        if has_failed(self.run.ranks[wait.rank].ending):  # somebody lost patience first
            limit = min(limit, _LONG_BEFORE_A_KILL_NS)
        return wait.lasted >= limit

    @functools.cached_property
    def knots(self) -> list[Knot]:
        """The ends of all overdue waits, and the cycles that no amount of waiting can undo."""
        found = self.graph.knots(self.overdue)
        cycles = [
            knot for knot in self.graph.knots(self.waits) if knot.is_cycle and knot not in found
        ]
        return found + [knot for knot in cycles if all(map(self._is_surely_blocked, knot.ranks))]

    def own_waits(self, number: int) -> list[Wait]:
        """Without collectives that its own device is keeping the others in."""
        return [one for one in self.waits.get(number, ()) if number not in one.attendance.queued]

    def longest(self, ranks: Iterable[int]) -> int:
        return max(
            (wait.lasted for number in ranks for wait in self.waits.get(number, ())), default=-1
        )

    def is_stale(self, rank: Rank) -> bool:
        """Its record stops well before the others', and nothing says that it has ended."""
        if rank.ending.fate is not Fate.UNKNOWN or not rank.process.is_recorded:
            return False
        clock = alignment(self.run)[rank.number]
        return (
            self._newest_sign_of_life - int(clock.to_common(rank.process.last_seen))
            > _STALE_AFTER_NS
        )

    @functools.cached_property
    def _newest_sign_of_life(self) -> int:
        clocks = alignment(self.run)
        return max(int(clocks[rank.number].to_common(rank.process.last_seen)) for rank in self.run)

    def _is_surely_blocked(self, number: int) -> bool:
        rank, own = self.run.ranks[number], self.waits[number]
        # Only a blocking call proves it: beside an async one, the rank may yet do its part.
        in_that_call = len(own) == 1 and user_frame(own[0].stack) == user_frame(main_stack(rank))
        settled = own[0].lasted >= _PROVEN_AFTER_NS
        return settled and in_that_call and doing(rank, main_stack(rank)) is Doing.COMMUNICATING
