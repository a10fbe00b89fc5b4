"""Sorts the ranks' dumps into attempts of a job, and says which attempt a user means.

Several jobs may write to one folder at once. Ranks are put together only on proof that they belong
together, since `--abort-on-hang` acts on the result.
"""

from collections.abc import Iterable, Sequence

from rankscope.core.dump.recorded_process import RecordedProcess
from rankscope.core.dump.roles import Roles
from rankscope.core.dump.worlds import renumber_groups

_SLACK_ON_ONE_HOST_NS = 10 * 10**9
_SLACK_BETWEEN_HOSTS_NS = 120 * 10**9  # their clocks differ, and so do their start-up times


class Attempt:
    def __init__(self, rank: int | None, process: RecordedProcess) -> None:
        seat = process.seat
        self.ranks = {rank or 0: process}
        self.helpers: list[RecordedProcess] = []
        """The other recorded processes that its ranks started."""
        self.world_size = 1 if rank is None else seat.size
        self.published_id = seat.published_id
        self.master = seat.master
        self.rendezvous = seat.rendezvous
        self.started = process.started
        self.last_seen = process.last_seen
        self.runs = {process.get("run", str)}
        self._origins = _origins(process)
        self._restarts_on = {process.get("clock", str): process.get("restarts", str)}
        # Release 0.1.0 recorded nothing that would prove it, so its dumps join on a likeness.
        self._needs_proof = process.get("network", str) is not None

    @property
    def is_complete(self) -> bool:
        return len(self.ranks) == self.world_size

    @property
    def tokens(self) -> set[str]:
        return {process.token for process in self.ranks.values()}

    @property
    def standing(self) -> int:
        return max(process.standing for process in self.ranks.values())

    @property
    def program(self) -> object:
        """Equal for the attempts of a job that is restarted."""
        return self.ranks[min(self.ranks)].get("script", str), (self.world_size or 1) > 1

    def has_failed(self) -> bool:
        return any(process.has_failed() for process in self.ranks.values())

    def absorb(self, other: "Attempt") -> None:
        self.ranks |= other.ranks
        self.world_size = self.world_size or other.world_size
        self.published_id = self.published_id or other.published_id
        self.master = self.master or other.master
        self.rendezvous = self.rendezvous or other.rendezvous
        self.started = min(self.started, other.started)
        self.last_seen = max(self.last_seen, other.last_seen)
        self.runs |= other.runs
        self._origins |= other._origins
        self._restarts_on |= other._restarts_on

    def has_room_for(self, other: "Attempt") -> bool:
        if not self.ranks.keys().isdisjoint(other.ranks.keys()):
            return False
        if self.published_id and other.published_id:
            return self.published_id == other.published_id
        if _differ(self.world_size, other.world_size) or _differ(self.master, other.master):
            return False
        if not self._is_linked_to(other):
            return False
        shared_hosts = self._restarts_on.keys() & other._restarts_on.keys()
        if any(self._restarts_on[host] != other._restarts_on[host] for host in shared_hosts):
            return False
        slack = _SLACK_ON_ONE_HOST_NS if shared_hosts else _SLACK_BETWEEN_HOSTS_NS
        return self.distance_to(other)[0] <= slack

    def distance_to(self, other: "Attempt") -> tuple[int, int]:
        gap = max(0, other.started - self.last_seen, self.started - other.last_seen)
        return gap, abs(self.started - other.started)

    def _is_linked_to(self, other: "Attempt") -> bool:
        if not (self._needs_proof or other._needs_proof) or self._origins & other._origins:
            return True
        if self.rendezvous and other.rendezvous:
            return self.rendezvous == other.rendezvous
        # A rank that has yet to call `init_process_group` knows only what its variables say.
        return bool(({self.master, self.rendezvous} & {other.master, other.rendezvous}) - {None})


def sort_into_attempts(processes: Iterable[RecordedProcess]) -> list[Attempt]:
    """Oldest first. Processes that were no ranks are among the `helpers`, or in none."""
    roles = Roles(processes)
    attempts = _group(roles)
    # Ranks on their way into a new world still belong with those that are left in the one before.
    ahead = [
        process
        for attempt in attempts
        if not attempt.is_complete
        for process in attempt.ranks.values()
        if len(process.seat_positions()) > 1
    ]
    if ahead and len(attempts) > 1:
        attempts = _regroup_in_earlier_world(roles, ahead, len(attempts)) or attempts
    attempt_of = {}
    for attempt in attempts:
        _adopt_launching_rank(attempt, roles)
        renumber_groups(attempt.ranks)
        attempt_of.update({process.token: attempt for process in attempt.ranks.values()})
    for helper in roles.helpers:
        employers = [attempt_of[token] for token in helper.ancestors if token in attempt_of]
        if employers:
            employers[-1].helpers.append(helper)
    return sorted(attempts, key=lambda attempt: attempt.started)


def main_attempt(attempts: Sequence[Attempt]) -> Attempt:
    """The newest, but nothing that ran after a job or beside it may hide how that job ended."""
    jobs = jobs_among(attempts)
    runs = jobs[-1].runs - {None}
    if not runs:
        return jobs[-1]
    last_of_each_program = {job.program: job for job in jobs if job.runs & runs}
    programs = sorted(last_of_each_program.values(), key=lambda attempt: attempt.started)
    trainings = [job for job in programs if job.standing or (job.world_size or 1) > 1]
    for job in trainings:
        if job.has_failed():
            return job
    return programs[-1] if programs[-1].has_failed() or not trainings else trainings[-1]


def jobs_among(attempts: Sequence[Attempt]) -> list[Attempt]:
    """Oldest first, and never none."""
    jobs = [attempt for attempt in attempts if not _is_bystander(attempt)]
    return sorted(jobs or attempts, key=lambda attempt: attempt.started)


def _is_bystander(attempt: Attempt) -> bool:
    """A Python that merely inherited a rank's variables, and ended well without torch."""
    return not attempt.standing and all(
        "torch" not in (process.get("versions", dict) or {})
        and process.has_ended()
        and not process.has_failed()
        for process in attempt.ranks.values()
    )


def _group(roles: Roles) -> list[Attempt]:
    """Each `run`'s ranks first, so that none of them is taken by a neighbour that lacks one."""
    by_run: dict[str | None, list[Attempt]] = {}
    for process in roles.ranks:
        alone = Attempt(roles.number_of(process), process)
        by_run.setdefault(process.get("run", str), []).append(alone)
    return _merge([attempt for parts in by_run.values() for attempt in _merge(parts)])


def _merge(parts: list[Attempt]) -> list[Attempt]:
    complete: list[Attempt] = []
    incomplete: list[Attempt] = []
    # Those with a published id go first, since they fix the attempts that the others can join.
    for part in sorted(parts, key=lambda part: (part.published_id is None, part.started)):
        fitting = [] if part.is_complete else [*filter(part.has_room_for, incomplete)]
        attempt = part
        if fitting:
            attempt = min(fitting, key=part.distance_to)
            incomplete.remove(attempt)
            attempt.absorb(part)
        (complete if attempt.is_complete else incomplete).append(attempt)
    return complete + incomplete


def _regroup_in_earlier_world(
    roles: Roles, ahead: list[RecordedProcess], count: int
) -> list[Attempt] | None:
    """None unless that makes fewer attempts than `count`."""
    most_worlds = max(len(process.worlds) for process in ahead)
    for process in ahead:
        if len(process.worlds) == most_worlds:
            process.seat_position = process.seat_positions()[-2]
    attempts = _group(roles)
    if len(attempts) < count:
        return attempts
    for process in ahead:
        process.seat_position = process.seat_positions()[-1]
    return None


def _adopt_launching_rank(attempt: Attempt, roles: Roles) -> None:
    """Lightning's rank 0 starts the others, and looks like a launcher until it joins them."""
    second = attempt.ranks.get(1)
    if 0 in attempt.ranks or not second or second.get("spawn_index", int) is not None:
        return
    parent = roles.launcher_of(second)
    if not parent or parent.get("pid", int) == second.get("pid", int):
        return
    if parent.get("script", str) == second.get("script", str):
        attempt.absorb(Attempt(0, parent))


def _origins(process: RecordedProcess) -> set[object]:
    """Whatever started it. Ranks that share one of these were started together."""
    run, launch = process.get("run", str), process.get("launch", str)
    origins: set[object] = {run or (process.get("clock", str), process.get("parent_pid", int))}
    if launch:
        origins.add(launch)
    return origins


def _differ(first: object, second: object) -> bool:
    return first is not None and second is not None and first != second
