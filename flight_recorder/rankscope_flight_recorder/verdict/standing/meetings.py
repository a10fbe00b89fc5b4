"""Who has come to a collective, a message or the making of a group, and who is awaited there."""

import collections
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rankscope.core.model.collectives import (
    OPEN_STATES,
    POINT_TO_POINT,
    RENDEZVOUS,
    CollectiveFlag,
    Op,
    State,
)
from rankscope.core.model.columns import is_message
from rankscope.core.model.lookalikes import WitnessOf
from rankscope.core.model.process import Fate
from rankscope.core.model.run import Rank, Run
from rankscope.core.model.tables import Rows
from rankscope.core.timing.alignment import alignment
from rankscope.core.timing.matching import line_up
from rankscope_flight_recorder.notes import SetupBegan

NEED_ALL = (*RENDEZVOUS, Op.ALL_TO_ALL)
_ABORTS_AFTER_NS = 10**9
_NOBODY: frozenset[int] = frozenset()


@dataclass(frozen=True, eq=False)
class Meeting:
    """Ranks that wait in the same thing share one object, which keeps the wait graph small."""

    members: tuple[int, ...] = ()
    absent: frozenset[int] = _NOBODY
    """Their hosts never issued it."""
    queued: frozenset[int] = _NOBODY
    """Their hosts issued it, and their devices never got there."""
    unseen: frozenset[int] = _NOBODY
    """The evidence does not tell."""
    deserted: frozenset[int] = _NOBODY
    """They issued it, and exited before it ended. They count as absent too."""
    has_started: bool = False
    """On every member's device."""
    is_finished_by_most: bool = False
    """So the few devices that have not finished it have stopped, and wait for nobody."""
    is_proven: bool = True
    """If not, the absent ranks may have issued it where we cannot see."""
    alike: WitnessOf = field(default_factory=dict)
    """Members that were not read. They are in none of the sets above."""

    @property
    def awaited(self) -> frozenset[int]:
        return self.absent | self.queued


class Meetings:
    def __init__(self, run: Run) -> None:
        self.run = run
        self._known: dict[object, Meeting] = {}
        self.issued_by_all = np.full(len(run.groups), np.iinfo(np.int64).max)
        """For each group, a sequence number beyond which some member is known not to be."""
        for rank in run:
            for group in rank.progress:
                if (issued := self._issued(rank.number, group)) is not None:
                    self.issued_by_all[group] = min(self.issued_by_all[group], issued)

    def of_call(self, rank: Rank, row: Any) -> Meeting:
        if row["op"] in POINT_TO_POINT:
            return self._of_message(rank, row)
        group, seq = int(row["group"]), int(row["seq"])
        if row["state"] == State.FAILED and seq < 0 and group in rank.progress:
            seq = rank.progress[group].issued + 1  # a call that raises gives its number back
        if (group, seq) not in self._known:
            self._known[group, seq] = self._of_collective(group, seq)
        return self._known[group, seq]

    def of_setup(self, began: SetupBegan) -> Meeting:
        key = (began.function, began.number, str(began.members))
        if key not in self._known:
            members = tuple(began.members or self.run.world)
            seen = [rank for number in members if (rank := self._visible(number))]
            absent = frozenset(rank.number for rank in seen if not _has_begun(rank, began))
            unseen = frozenset(members) - {rank.number for rank in seen}
            unseen = unseen.difference(self.run.lookalikes.in_place)
            self._known[key] = Meeting(members, absent, unseen=unseen)
        return self._known[key]

    def is_ahead_of_its_excerpt(self, rank: Rank) -> bool:
        """Whether the excerpt leaves out a collective that another member has not got past."""
        outline = rank.outline
        latest = outline.kept_rows(outline.facts["last_row"])
        is_numbered = ~is_message(latest) & (latest["seq"] > 0)
        is_ahead = is_numbered & (latest["seq"] > self.issued_by_all[latest["group"]])
        for group in set(latest["group"][is_ahead].tolist()):
            in_group, limit = is_numbered & (latest["group"] == group), self.issued_by_all[group]
            indexes = outline.where(in_group, since=outline.tail_start)
            if len(indexes) and outline.column("seq", indexes[:1])[0] <= limit:
                continue
            indexes = outline.where(in_group)
            if not outline.keeps(indexes[outline.column("seq", indexes) >= limit]).all():
                return True
        return False

    def _visible(self, number: int) -> Rank | None:
        rank = self.run.ranks.get(number)
        return None if rank is None or rank.ending.fate is Fate.DETACHED else rank

    def _issued(self, number: int, group: int) -> int | None:
        rank = self._visible(number)
        if rank is None or self.run.groups[group].comparable_from is None:
            return None
        return rank.progress[group].issued if group in rank.progress else None

    def _of_collective(self, group: int, seq: int) -> Meeting:
        members = self.run.groups[group].members
        lined = line_up(self.run).get(group)
        position = lined.position_of(seq) if lined else None
        rows = lined.at(position) if lined and position is not None else {}
        is_moving = group in self.run.lookalikes.compared_until
        alike = {} if is_moving else self.run.lookalikes.in_group.get(group, {})
        issued = {
            number: self._issued(number, group)
            for number in members
            if number not in rows and number not in alike
        }
        absent = {number for number, last in issued.items() if last is not None and last < seq}
        states = {row["state"] for row in rows.values()}
        is_launched = any(row["flags"] & CollectiveFlag.END_MARKED for row in rows.values())
        absent |= {number for number, row in rows.items() if is_launched and _is_unlaunched(row)}
        deserted = {number for number, row in rows.items() if self._has_deserted(number, row)}
        absent |= deserted
        queued = {
            number for number, row in rows.items() if _is_queued(row, State.STARTED in states)
        }
        needs_all_devices = any(
            row["flags"] & CollectiveFlag.ON_DEVICE and row["op"] in NEED_ALL
            for row in rows.values()
        )
        speakers = (alike.get(number, number) for number in members)
        finished = sum(
            count * self._has_finished(number, group, seq, rows.get(number))
            for number, count in collections.Counter(speakers).items()
        )
        # With a member missing, it was an abort that ended it on the others.
        can_have_finished = needs_all_devices and not absent and not queued
        return Meeting(
            members,
            frozenset(absent),
            frozenset(queued),
            unseen=frozenset(number for number, last in issued.items() if last is None),
            deserted=frozenset(deserted),
            has_started=not issued and states == {State.STARTED},
            is_finished_by_most=can_have_finished and finished * 2 >= len(members),
            alike=alike,
        )

    def _has_deserted(self, number: int, row: Any) -> bool:
        ending = self.run.ranks[number].ending
        return ending.fate is Fate.EXITED and not ending.has_failed and row["state"] in OPEN_STATES

    def _has_finished(self, number: int, group: int, seq: int, row: Any) -> bool:
        if row is not None and row["flags"] & CollectiveFlag.END_MARKED:
            # A watchdog that gives up aborts the communicator, and that ends its kernels too.
            ending = self.run.ranks[number].ending
            was_aborted = ending.cause.is_cut_off and row["end"] - row["start"] >= _ABORTS_AFTER_NS
            return bool(row["state"] == State.DONE and not was_aborted)
        rank = self.run.ranks.get(number)
        progress = rank.progress.get(group) if rank else None
        return progress is not None and (progress.completed or 0) >= seq

    def _of_message(self, rank: Rank, row: Any) -> Meeting:
        if row["peer"] < 0:
            others = frozenset(self.run.groups[row["group"]].members) - {rank.number}
            return Meeting(unseen=others)
        members = (int(row["peer"]),)
        peer = self._visible(members[0])
        if peer is None or not peer.progress:
            return Meeting(members, unseen=frozenset(members))
        channel = _other_end(peer, rank, row)
        if row["seq"] > 0:
            answers = channel[channel["seq"] >= row["seq"]]
        else:
            answers = channel[np.isin(channel["state"], OPEN_STATES)]
        if not len(channel) and _may_have_dropped(self.run, peer, rank, row):
            return Meeting(members, unseen=frozenset(members))
        is_launched = row["flags"] & CollectiveFlag.END_MARKED
        if not len(answers) or (is_launched and _is_unlaunched(answers[0])):
            return Meeting(members, absent=frozenset(members))
        if self._has_deserted(peer.number, answers[0]):
            return Meeting(members, absent=frozenset(members), deserted=frozenset(members))
        if _is_queued(answers[0], row["state"] == State.STARTED):
            return Meeting(members, queued=frozenset(members))
        return Meeting(members)


def _is_queued(row: Any, has_another_started: bool) -> bool:
    """A backend's counters may never report a start, so they prove it only beside one that does."""
    is_certain = has_another_started or row["flags"] & CollectiveFlag.MARKED
    return bool(row["state"] == State.QUEUED and is_certain)


def _is_unlaunched(row: Any) -> bool:
    """The device is ready for it, but the host is still inside the backend."""
    progress = row["flags"] & (CollectiveFlag.IN_CALL | CollectiveFlag.END_MARKED)
    return bool(progress == CollectiveFlag.IN_CALL and row["start"] > 0)


def _other_end(peer: Rank, rank: Rank, row: Any) -> Any:
    """The peer's rows in that channel, as far back as they can answer this one."""

    def in_channel(rows: Rows) -> Rows:
        chosen: Rows = rows[
            (rows["op"] == (Op.RECV if row["op"] == Op.SEND else Op.SEND))
            & (rows["group"] == row["group"])
            & (rows["peer"] == rank.number)
            & (rows["tag"] == row["tag"])
            & ((rows["state"] != State.FAILED) | (rows["seq"] > 0))
        ]
        return chosen

    kept = in_channel(peer.outline.excerpt)
    is_enough = row["seq"] <= 0 or row["seq"] in kept["seq"] or (kept["seq"] < row["seq"]).all()
    return kept if is_enough else in_channel(peer.collectives)


def _may_have_dropped(run: Run, peer: Rank, rank: Rank, row: Any) -> bool:
    """Whether the peer's oldest row is younger than a message that may have ended."""
    is_open = row["end"] <= 0 and row["state"] != State.ISSUED
    if is_open or not len(peer.outline) or peer.outline.kind(0)["seq"] == 1:
        return False
    clocks = alignment(run)
    oldest = clocks[peer.number].to_common(peer.outline.kind(0)["issued"])
    return bool(oldest > clocks[rank.number].to_common(row["issued"]))


def _has_begun(rank: Rank, began: SetupBegan) -> bool:
    setups = [note for note in rank.notes_of(SetupBegan) if note.function == began.function]
    if began.function == "init_process_group" and not setups:
        return any(progress.issued for progress in rank.progress.values())  # it records from later
    return any(note.members == began.members and note.number >= began.number for note in setups)
