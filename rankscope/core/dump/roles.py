"""Tells ranks from launchers and helpers, which no process can know of itself at its start."""

from collections.abc import Iterable

from rankscope.core.capture.identity import Standing
from rankscope.core.dump.recorded_process import RecordedProcess


class Roles:
    def __init__(self, processes: Iterable[RecordedProcess]) -> None:
        # Of a dump and its mirror, the one that has seen more counts.
        by_recency = sorted(processes, key=lambda process: process.last_seen)
        self._by_token = {process.token: process for process in by_recency}
        everyone = sorted(self._by_token.values(), key=lambda process: process.started)
        self._runs_with_ranks = {
            process.get("run", str)
            for process in everyone
            if process.standing or process.rank is not None
        }
        helpers = {process.token for process in everyone if self._is_helper(process)}
        parents = {
            parent.token
            for process in everyone
            if process.token not in helpers
            for parent in self._started_by(process)
        }
        self.launchers: dict[str, RecordedProcess] = {}
        self.helpers: list[RecordedProcess] = []
        self.ranks: list[RecordedProcess] = []
        for process in everyone:
            if process.token in parents and process.standing < Standing.MEMBER:
                self.launchers[process.token] = process
            elif process.token in helpers:
                self.helpers.append(process)
            else:
                self.ranks.append(process)
        self._first_spawned_rank = {
            process.ancestors[-1]: process.rank - index
            for process in self.ranks
            if process.ancestors
            and process.rank is not None
            and (index := process.get("spawn_index", int)) is not None
        }

    def number_of(self, process: RecordedProcess) -> int | None:
        """Its rank, also before it has learnt that itself."""
        if process.rank is not None:
            return process.rank
        index = process.get("spawn_index", int)
        if index is None:
            return self._number_after_parents(process)
        return max(0, index + self._first_spawned_rank.get(_parent_token(process), 0))

    def launcher_of(self, process: RecordedProcess) -> RecordedProcess | None:
        return self.launchers.get(_parent_token(process))

    def _ancestors(self, process: RecordedProcess) -> list[RecordedProcess]:
        return [self._by_token[token] for token in process.ancestors if token in self._by_token]

    def _started_by(self, process: RecordedProcess) -> list[RecordedProcess]:
        """What a process trained before an `os.execv` stays an attempt."""
        return [
            parent
            for parent in self._ancestors(process)
            if not (parent.standing and _is_same_process(parent, process))
        ]

    def _is_helper(self, process: RecordedProcess) -> bool:
        parents = [
            parent for parent in self._ancestors(process) if not _is_same_process(parent, process)
        ]
        if any(_works_for(process, parent) for parent in parents):
            return True
        if process.standing or process.get("spawn_index", int) is not None:
            return False
        if self._number_after_parents(process) is not None:
            return False
        if process.rank is not None:
            return any(parent.rank == process.rank and parent.standing for parent in parents)
        return bool(parents) or process.get("run", str) in self._runs_with_ranks

    def _number_after_parents(self, process: RecordedProcess) -> int | None:
        """Lightning's first rank on a host starts the others, with only their local rank."""
        parent = self._by_token.get(_parent_token(process))
        if not parent or parent.rank is None or parent.standing < Standing.MEMBER:
            return None
        rank = parent.rank + (process.get("local_rank", int) or 0)
        return rank if parent.rank < rank < (parent.world_size or 0) else None


def _works_for(process: RecordedProcess, parent: RecordedProcess) -> bool:
    """What a working rank starts is its helper, even if that makes a process group of its own.

    torch's asynchronous checkpointing does so, and so does an inference engine.
    """
    if process.seat.published_id and process.seat.published_id == parent.seat.published_id:
        return False
    has_trained = parent.dump.header.step > 0
    if not 0 <= parent.joined_at < process.started:
        is_alone = process.standing == Standing.MEMBER and process.world_size == 1
        return has_trained and is_alone
    # A launcher may have tried a world of one before it started the real ranks.
    return has_trained or (parent.world_size or 1) > 1 or process.world_size == 1


def _is_same_process(parent: RecordedProcess, process: RecordedProcess) -> bool:
    return all(parent.get(key, object) == process.get(key, object) for key in ("pid", "clock"))


def _parent_token(process: RecordedProcess) -> str:
    return process.ancestors[-1] if process.ancestors else ""
