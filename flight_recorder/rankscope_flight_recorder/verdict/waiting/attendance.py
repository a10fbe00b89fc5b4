"""Who has turned up for a collective, a message or the creation of a group."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from rankscope.core.model.collectives import OPEN_STATES, RENDEZVOUS, CollectiveFlag, Op, State
from rankscope.core.model.notes import RawNote
from rankscope.core.model.process import Fate
from rankscope.core.model.run import Rank, Run
from rankscope.core.timing.alignment import alignment
from rankscope.core.timing.matching import line_up

NEED_ALL = (*RENDEZVOUS, Op.ALL_TO_ALL)
_NOBODY: frozenset[int] = frozenset()


@dataclass(frozen=True, eq=False)
class Attendance:
    """Ranks that wait in the same thing share one object, which keeps the wait graph small."""

    absent: frozenset[int] = _NOBODY
    """They never issued it."""
    queued: frozenset[int] = _NOBODY
    """They issued it, but their devices never got there, while others' did."""
    unseen: frozenset[int] = _NOBODY
    """The input does not tell."""
    started: bool = False
    """Every member's device began it."""
    finished_by_most: bool = False
    """So the few devices that have not finished it have stopped, and wait for nobody."""

    @property
    def awaited(self) -> frozenset[int]:
        return self.absent | self.queued


class Register:
    def __init__(self, run: Run) -> None:
        self.run = run
        self._known: dict[object, Attendance] = {}
        self.issued_by_all = np.full(len(run.groups), np.iinfo(np.int64).max)
        """For each group, a sequence number beyond which some member is known not to be."""
        for rank in run:
            for group in rank.progress:
                if (issued := self._issued(rank.number, group)) is not None:
                    self.issued_by_all[group] = min(self.issued_by_all[group], issued)

    def of_collective(self, row: Any) -> Attendance:
        group, seq = int(row["group"]), int(row["seq"])
        if (group, seq) not in self._known:
            self._known[group, seq] = self._call_roll(group, seq)
        return self._known[group, seq]

    def of_message(self, rank: Rank, row: Any) -> Attendance | None:
        """None if the peer has done its part, and only the call to `wait` is outstanding."""
        if row["peer"] < 0:
            return Attendance(
                unseen=frozenset(self.run.groups[row["group"]].members) - {rank.number}
            )
        peer = self.run.ranks.get(int(row["peer"]))
        only_peer = frozenset([int(row["peer"])])
        if peer is None or not peer.progress or peer.ending.fate is Fate.DETACHED:
            return Attendance(unseen=only_peer)
        rows = peer.collectives
        answers = rows[
            (rows["op"] == (Op.RECV if row["op"] == Op.SEND else Op.SEND))
            & (rows["group"] == row["group"])
            & (rows["peer"] == rank.number)
            & (rows["tag"] == row["tag"])
        ]
        if row["seq"] > 0:
            answered = (answers["seq"] >= row["seq"]).any()
        else:
            answered = np.isin(answers["state"], OPEN_STATES).any()
        if not answered and not len(answers) and _may_have_dropped(self.run, peer, rank, row):
            return Attendance(unseen=only_peer)
        if not answered:
            return Attendance(absent=only_peer)
        is_stuck = row["flags"] & CollectiveFlag.ON_DEVICE or row["state"] != State.STARTED
        return Attendance() if is_stuck else None

    def of_setup(self, began: RawNote) -> Attendance:
        function, number, members = (
            began.data.get(key) for key in ("function", "number", "members")
        )
        key = (str(function), str(number), str(members))
        if key not in self._known:
            listed = members if isinstance(members, list) else range(self.run.world_size or 0)
            everyone = [one for one in listed if type(one) is int]
            seen = [self.run.ranks[one] for one in everyone if one in self.run.ranks]
            seen = [rank for rank in seen if rank.ending.fate is not Fate.DETACHED]
            absent = frozenset(rank.number for rank in seen if not _has_begun(rank, began))
            self._known[key] = Attendance(
                absent, unseen=frozenset(everyone) - {rank.number for rank in seen}
            )
        return self._known[key]

    def _issued(self, number: int, group: int) -> int | None:
        rank = self.run.ranks.get(number)
        if rank is None or group not in rank.progress or rank.ending.fate is Fate.DETACHED:
            return None
        return (
            None if self.run.groups[group].comparable_from is None else rank.progress[group].issued
        )

    def _call_roll(self, group: int, seq: int) -> Attendance:
        lined = line_up(self.run).get(group)
        position = lined.position_of(seq) if lined else None
        present = lined.at(position) if lined and position is not None else {}
        issued = {
            one: self._issued(one, group)
            for one in self.run.groups[group].members
            if one not in present
        }
        states = {number: row["state"] for number, row in present.items()}
        some_started = State.STARTED in states.values()
        members = self.run.groups[group].members
        counters = [
            self.run.ranks[one].progress.get(group) for one in members if one in self.run.ranks
        ]
        finished = sum(1 for one in counters if one and (one.completed or 0) >= seq)
        on_device = any(
            row["flags"] & CollectiveFlag.ON_DEVICE and row["op"] in NEED_ALL
            for row in present.values()
        )
        absent = frozenset(one for one, last in issued.items() if last is not None and last < seq)
        return Attendance(
            # With a member absent, it was an abort that ended it on the others.
            finished_by_most=on_device and not absent and finished * 2 >= len(members) > 0,
            absent=absent,
            queued=frozenset(
                one for one, state in states.items() if some_started and state == State.QUEUED
            ),
            unseen=frozenset(one for one, last in issued.items() if last is None),
            started=not issued and set(states.values()) == {State.STARTED},
        )


def _may_have_dropped(run: Run, peer: Rank, rank: Rank, row: Any) -> bool:
    """Whether the peer's oldest row is younger than a message that has ended."""
    if row["end"] <= 0 or not len(peer.collectives):
        return False
    clocks = alignment(run)
    oldest = clocks[peer.number].to_common(peer.collectives["issued"][0])
    return bool(oldest > clocks[rank.number].to_common(row["issued"]))


def _has_begun(rank: Rank, began: RawNote) -> bool:
    function, members = began.data.get("function"), began.data.get("members")
    own = [
        note.data
        for note in rank.notes
        if note.kind == "setup" and note.data.get("function") == function
    ]
    same = [data.get("number") for data in own if data.get("members") == members]
    if function == "init_process_group" and not own:
        return any(
            progress.issued for progress in rank.progress.values()
        )  # it began recording later
    number = began.data.get("number")
    return any(isinstance(one, int) and isinstance(number, int) and one >= number for one in same)
