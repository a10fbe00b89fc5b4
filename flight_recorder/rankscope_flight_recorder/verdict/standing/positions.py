"""What the evidence shows of each rank by itself, before anything is said about causes."""

from dataclasses import dataclass, replace

from rankscope.core.capture.settings import DEFAULT_HANG_AFTER
from rankscope.core.model.causes import Cause
from rankscope.core.model.frames import user_frame
from rankscope.core.model.process import Capability, Fate
from rankscope.core.model.run import Rank, Run
from rankscope.core.model.tables import UNKNOWN
from rankscope.core.timing.alignment import final_alignment
from rankscope.core.timing.freezes import frozen_times
from rankscope.core.timing.intervals import between
from rankscope_flight_recorder.verdict.standing.activity import (
    Activity,
    end_of,
    host_activity,
    main_stack,
)
from rankscope_flight_recorder.verdict.standing.devices import DevicePosition, device_position
from rankscope_flight_recorder.verdict.standing.hidden_errors import hidden_cause
from rankscope_flight_recorder.verdict.standing.meetings import Meeting, Meetings
from rankscope_flight_recorder.verdict.standing.waits import (
    Wait,
    WaitKind,
    device_waits,
    host_waits,
)

_LONG_BEFORE_A_KILL_NS = 10 * 10**9
_STALE_AFTER_NS = 8 * 10**9


def hang_after_ns(run: Run) -> int:
    return run.hang_after_ns or int(DEFAULT_HANG_AFTER * 1e9)


@dataclass
class Position:
    rank: Rank
    cause: Cause
    activity: Activity
    device: DevicePosition | None
    host_waits: list[Wait]
    device_waits: list[Wait]
    is_stale: bool = False
    """Its record stops well before the others', and nothing says that it has ended."""
    is_frozen: bool = False
    """It lives, but its heartbeat has stopped while those on the same host go on."""

    @property
    def has_exited(self) -> bool:
        return self.rank.ending.fate is Fate.EXITED and self.cause is Cause.NONE

    @property
    def awaits_device(self) -> bool:
        """A host that is busy elsewhere still depends on a device whose stream is held up."""
        if self.device is None:
            return bool(self.device_waits)
        may_be_syncing = self.activity.may_await_device or self.cause.is_cut_off
        return self.device.busy_streams > 0 or (bool(self.device_waits) and may_be_syncing)

    @property
    def device_still_ns(self) -> int | None:
        """Since its device last moved. None if the record does not show the present."""
        ending = self.rank.ending
        is_running = self.cause is Cause.NONE or ending.stopped_by_us
        has_left = ending.fate in (Fate.EXITED, Fate.DETACHED)
        if not self.device or not is_running or has_left or self.is_stale or self.is_frozen:
            return None
        return end_of(self.rank) - self.device.moved_at

    @property
    def waits(self) -> list[Wait]:
        """All that holds the rank up."""
        if self.is_stale or self.is_frozen or self.has_exited:
            return []  # a record that stops early shows a wait that may long be over
        if not self.awaits_device:
            return self.host_waits
        if self.device is None or self.device_waits:
            return self.host_waits + self.device_waits
        stack, step, since = self.device.queued_before, self.device.step, self.device.moved_at
        behind = Wait(self.rank.number, WaitKind.DEVICE, Meeting(), stack, step, since)
        return [*self.host_waits, behind]


class Positions(dict[int, Position]):
    def __init__(self, run: Run) -> None:
        self.run = run
        meetings = Meetings(run)
        super().__init__({rank.number: _position_of(meetings, rank) for rank in run})
        self._find_silent_ranks()
        if not any(position.waits for position in self.values()):
            self._infer_waits_from_stacks()
        self.devices_still_for = min(self._times_since_devices_moved(), default=None)

    def lasted(self, wait: Wait) -> int:
        """Since any device last moved, and less the time in which the rank was stopped."""
        rank = self.run.ranks[wait.rank]
        if wait.since <= 0 or end_of(rank) <= 0:
            return UNKNOWN
        lasted = (between(wait.since, end_of(rank)) - frozen_times(rank)).total
        if self.devices_still_for is not None:
            lasted = min(lasted, self.devices_still_for)
        return max(0, lasted)

    def is_long(self, wait: Wait) -> bool:
        limit = hang_after_ns(self.run)
        if self.run.ranks[wait.rank].ending.has_failed:  # somebody lost patience first
            limit = min(limit, _LONG_BEFORE_A_KILL_NS)
        return self.lasted(wait) >= limit

    def _times_since_devices_moved(self) -> list[int]:
        times = (position.device_still_ns for position in self.values())
        return [time for time in times if time is not None]

    def _find_silent_ranks(self) -> None:
        beating = [rank for rank in self.run if Capability.HEARTBEAT in rank.capabilities]
        clocks = final_alignment(self.run) if beating else {}
        seen = {
            rank: int(clocks[rank.number].to_common(rank.process.last_seen)) for rank in beating
        }
        newest = max(seen.values(), default=0)
        for rank in beating:
            is_behind = newest - seen[rank] > _STALE_AFTER_NS
            self[rank.number].is_stale = is_behind and rank.ending.fate is Fate.UNKNOWN
        living = [
            rank
            for rank in beating
            if (rank.ending.fate is Fate.RUNNING or rank.ending.stopped_by_us)
            and rank.main_thread  # so its sampler did run
        ]
        newest_on: dict[object, int] = {}
        for rank in living:
            newest_on[rank.clock_domain] = max(newest_on.get(rank.clock_domain, 0), end_of(rank))
        for rank in living:
            silence = newest_on[rank.clock_domain] - end_of(rank)
            self[rank.number].is_frozen = silence > _STALE_AFTER_NS

    def _infer_waits_from_stacks(self) -> None:
        """For evidence that holds no calls: ranks in torch's calls wait for those that are not."""
        stacks = {
            rank.number: stack
            for rank in self.run
            if Capability.AFTER_FAILURE in rank.capabilities and (stack := main_stack(rank))
        }
        in_calls = (Activity.COMMUNICATING, Activity.SYNCING)
        lines = {user_frame(stacks[rank]) for rank in stacks if self[rank].activity in in_calls}
        # A rank on the very line at which others wait is waiting too, whatever lies below it.
        waiting = {rank for rank, stack in stacks.items() if user_frame(stack) in lines}
        absent = frozenset(stacks.keys() - waiting)
        unseen = frozenset(self.run.missing_ranks).union(self.keys() - stacks.keys())
        is_proven = len(absent) < len(waiting) and not self.run.missing_ranks
        meeting = Meeting(absent=absent, unseen=unseen, is_proven=is_proven)
        for rank in waiting:
            wait = Wait(rank, WaitKind.UNRECORDED_CALL, meeting, stacks[rank], UNKNOWN, UNKNOWN)
            self[rank].host_waits = [wait]


def _position_of(meetings: Meetings, rank: Rank) -> Position:
    cause = rank.ending.cause
    if cause in (Cause.NONE, Cause.OWN):
        cause = hidden_cause(meetings, rank) or cause
    position = Position(
        rank, cause, host_activity(rank), device_position(meetings.run, rank), [], []
    )
    if rank.ending.fate is Fate.DETACHED or position.has_exited:
        return position
    position.host_waits = host_waits(meetings, rank, is_cut_off=cause.is_cut_off)
    position.device_waits = device_waits(meetings, rank)
    if device := position.device:
        position.device_waits = [
            replace(
                wait,
                since=max(wait.since, device.moved_at),
                # Marks do not say which of several busy streams waits for which.
                is_certain=device.busy_streams == 0
                or (wait.is_certain and device.busy_streams == 1),
            )
            for wait in position.device_waits
        ]
    return position
