"""Tells ranks from launchers and helpers, and sorts their dumps into attempts of a job."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from rankscope.core.capture.identity import Standing
from rankscope.core.dump.recorded_process import RecordedProcess

_SLACK_ON_ONE_HOST_NS = 10 * 10**9
_SLACK_BETWEEN_HOSTS_NS = 120 * 10**9  # their clocks differ, and so do their start-up times


@dataclass
class Attempt:
    ranks: dict[int, RecordedProcess] = field(default_factory=dict)
    published_id: str | None = None
    world_size: int | None = None
    master: str | None = None
    started: int = 0
    last_seen: int = 0
    latest_on: dict[str | None, RecordedProcess] = field(default_factory=dict)
    """By host."""

    def add(self, rank: int, process: RecordedProcess) -> None:
        self.started = min(self.started, process.started) if self.ranks else process.started
        self.last_seen = max(self.last_seen, process.last_seen)
        self.ranks[rank] = self.latest_on[process.get("clock", str)] = process
        self.published_id = self.published_id or process.get("attempt", str)
        self.world_size = self.world_size or process.world_size
        self.master = self.master or process.get("master", str)

    def has_room_for(self, rank: int, process: RecordedProcess) -> bool:
        if rank in self.ranks:
            return False
        if self.published_id and (own_id := process.get("attempt", str)):
            return own_id == self.published_id
        if _differ(self.world_size, process.world_size):
            return False
        if _differ(self.master, process.get("master", str)):
            return False
        neighbour = self.latest_on.get(process.get("clock", str))
        if neighbour and neighbour.get("restarts", str) != process.get("restarts", str):
            return False
        slack = _SLACK_ON_ONE_HOST_NS if neighbour else _SLACK_BETWEEN_HOSTS_NS
        return self.time_apart(process) <= slack

    def time_apart(self, process: RecordedProcess) -> int:
        return max(0, process.started - self.last_seen, self.started - process.last_seen)


def sort_into_attempts(processes: Iterable[RecordedProcess]) -> list[Attempt]:
    """Oldest first. Processes that were no ranks are in none of them."""
    # Of a dump and its mirror, the one that has seen more counts.
    by_token = {one.token: one for one in sorted(processes, key=lambda one: one.last_seen)}
    everyone = sorted(by_token.values(), key=lambda one: one.started)
    launchers, likely = _split_off_non_ranks(everyone, by_token)
    first_ranks = {
        one.ancestors[-1]: one.rank - index
        for one in likely
        if one.ancestors
        and one.rank is not None
        and (index := one.get("spawn_index", int)) is not None
    }
    attempts: list[Attempt] = []
    # Those with a published id go first, since they fix the attempts that the others can join.
    for process in sorted(likely, key=lambda one: one.get("attempt", str) is None):
        rank = _rank_of(process, first_ranks, by_token)
        fitting = [one for one in attempts if rank is not None and one.has_room_for(rank, process)]
        if fitting:
            attempt = min(
                fitting,
                key=lambda one: (one.time_apart(process), abs(one.started - process.started)),
            )
        else:
            attempts.append(attempt := Attempt(world_size=1 if rank is None else None))
        attempt.add(rank or 0, process)
    for attempt in attempts:
        _adopt_launching_rank(attempt, launchers)
    return sorted(attempts, key=lambda one: one.started)


def _split_off_non_ranks(
    everyone: list[RecordedProcess], by_token: dict[str, RecordedProcess]
) -> tuple[dict[str, RecordedProcess], list[RecordedProcess]]:
    def is_helper(one: RecordedProcess) -> bool:
        if one.standing > Standing.CANDIDATE or one.get("spawn_index", int) is not None:
            return False
        if _rank_after_parents(one, by_token) is not None:
            return False
        parents = [by_token[token] for token in one.ancestors if token in by_token]
        if one.rank is not None:
            return any(parent.rank == one.rank and parent.standing for parent in parents)
        return bool(parents) or one.get("run", str) in runs_with_ranks

    runs_with_ranks = {
        one.get("run", str) for one in everyone if one.standing or one.rank is not None
    }
    have_children = {token for one in everyone if not is_helper(one) for token in one.ancestors}
    launchers = {
        one.token: one
        for one in everyone
        if one.token in have_children and one.standing < Standing.MEMBER
    }
    return launchers, [one for one in everyone if one.token not in launchers and not is_helper(one)]


def _rank_of(
    process: RecordedProcess, first_ranks: dict[str, int], by_token: dict[str, RecordedProcess]
) -> int | None:
    if process.rank is not None:
        return process.rank
    if (index := process.get("spawn_index", int)) is None:
        return _rank_after_parents(process, by_token)
    return max(0, index + first_ranks.get("".join(process.ancestors[-1:]), 0))


def _rank_after_parents(
    process: RecordedProcess, by_token: dict[str, RecordedProcess]
) -> int | None:
    """Lightning's first rank on a host starts the others, and tells them only their local rank."""
    parent = by_token.get("".join(process.ancestors[-1:]))
    if not parent or parent.rank is None or parent.standing < Standing.MEMBER:
        return None
    rank = parent.rank + (process.get("local_rank", int) or 0)
    return rank if parent.rank < rank < (parent.world_size or 0) else None


def _adopt_launching_rank(attempt: Attempt, launchers: dict[str, RecordedProcess]) -> None:
    """Lightning's rank 0 starts the others, and looks like a launcher until it joins them."""
    second = attempt.ranks.get(1)
    if 0 in attempt.ranks or not second or second.get("spawn_index", int) is not None:
        return
    parent = launchers.get("".join(second.ancestors[-1:]))
    if parent and parent.get("script", str) == second.get("script", str):
        attempt.add(0, parent)


def _differ(one: object, other: object) -> bool:
    return one is not None and other is not None and one != other
