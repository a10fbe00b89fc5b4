"""A dump's groups and collectives."""

import functools
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from rankscope._native import rings
from rankscope.core.dump.dump_file import ID
from rankscope.core.dump.recorded_process import RecordedProcess
from rankscope.core.dump.translator import Translator
from rankscope.core.inputs.file_names import MOST_RANKS
from rankscope.core.model.collectives import (
    Call,
    CollectiveFlag,
    Group,
    Op,
    Progress,
    State,
    TensorSpec,
)
from rankscope.core.model.columns import is_message
from rankscope.core.model.process import Capability
from rankscope.core.model.run import Gap, Rank, Run
from rankscope.core.model.tables import COLLECTIVES, UNKNOWN, Rows
from rankscope.core.model.unseen_ranks import named_members

_CALLS_KEPT = 1024  # most ranks make the same ones
_GROUP_COLUMNS = {
    "issued": "i8",
    "started": "i8",
    "completed": "i8",
    "origin": "i8",
    "origins": "u8",
}


class _Membership(NamedTuple):
    rank: int
    local_id: int
    counters: Any


def read_groups(processes: Mapping[int, RecordedProcess], run: Run) -> dict[int, dict[int, int]]:
    """Sets each rank's `progress`, and returns how its group ids map to the run's."""
    memberships: dict[tuple[Any, ...], list[_Membership]] = {}
    for number, process in processes.items():
        counters = {int(row[ID]): row for row in process.dump.records("groups", **_GROUP_COLUMNS)}
        for fact in process.facts:
            if fact["kind"] == "group" and (key := _group_key(fact)) and fact["id"] in counters:
                memberships.setdefault(key, []).append(
                    _Membership(number, fact["id"], counters[fact["id"]])
                )
    group_ids: dict[int, dict[int, int]] = {number: {} for number in processes}
    for (name, members, generation, description), joined in memberships.items():
        comparable_from = _comparable_from(joined) if members else None
        named = named_members(members, processes) if isinstance(members, range) else members
        group = Group(name, named, generation, description, False, comparable_from)
        if comparable_from is None and any(
            member.counters["issued"] > member.counters["origin"] for member in joined
        ):
            why = (
                "its ranks began recording at different collectives"
                if members
                else "it was not made by torch.distributed"
            )
            run.gaps.append(Gap(f"group {group.label} is not lined up, because {why}"))
        index = run.groups.intern(group)
        for rank, local_id, counters in joined:
            group_ids[rank][local_id] = index
            completed, started = (int(counters[key]) for key in ("completed", "started"))
            run.rank(rank).progress[index] = Progress(
                int(counters["issued"]),
                None if completed < 0 else completed,
                None if started < 0 else started,
            )
    counting = {number for number, process in processes.items() if _counts_collectives(process)}
    for number in processes:
        if number not in counting:
            run.rank(number).progress.clear()
    _add_members_that_never_joined(counting, run)
    return group_ids


def _counts_collectives(process: RecordedProcess) -> bool:
    """If not, a counter that lags says nothing about the rank."""
    if any(fact.get("source") == "collectives" for fact in process.facts):
        return False
    sections = process.dump.sections
    if "groups" not in sections:
        return "torch" not in (process.get("versions", dict) or {})
    return (
        not sections["groups"].lost and not sections["facts"].lost and not process.dump.is_cut_short
    )


def _add_members_that_never_joined(counting: set[int], run: Run) -> None:
    for index, group in enumerate(run.groups):
        for number in counting.intersection(group.members):
            if index not in run.rank(number).progress:
                run.rank(number).progress[index] = Progress(0)


def _group_key(fact: dict[str, Any]) -> tuple[Any, ...] | None:
    try:
        listed = fact["members"]
        members = range(*listed["range"]) if isinstance(listed, dict) else tuple(map(int, listed))
        if len(members) > MOST_RANKS or type(fact["id"]) is not int:
            return None
        return str(fact["name"]), members, int(fact["generation"]), str(fact["description"])
    except (KeyError, TypeError, ValueError, OverflowError):
        return None


def _comparable_from(joined: list[_Membership]) -> int | None:
    """Ranks count alike from where they last began recording, if that was the same collective."""
    if len({int(member.counters["origins"]) for member in joined}) == 1:
        return 0
    origins = {int(member.counters["origin"]) for member in joined}
    return origins.pop() if len(origins) == 1 else None


def read_collectives(translator: Translator, group_ids: dict[int, int], rank: Rank) -> Rows:
    dump, run = translator.dump, translator.run

    def groups(ids: list[int]) -> list[int]:
        return [group_ids.get(local, 0) for local in ids]

    def calls(ids: list[int]) -> list[int]:
        texts = dump.texts("calls", ids)
        return [run.calls.intern(_parse_call(texts.get(local))) for local in ids]

    recent = dump.records("collectives")
    rows = translator.rows(COLLECTIVES, "collectives", recent, group=groups, call=calls)
    overdue = dump.records("overdue", id="u8")
    if len(overdue) and len(recent):
        overdue = overdue[overdue["id"] < recent[ID][0]]
        older = translator.rows(COLLECTIVES, "overdue", overdue, group=groups, call=calls)
        rows = np.concatenate([older, rows])
    # Most rings need none of these steps, and each would be a pass over the whole table.
    ops, states, any_flags = rings.codes_in(rows)
    if max(ops, default=0) > max(Op) or max(states, default=0) > max(State):
        rows["op"][rows["op"] > max(Op)] = Op.UNKNOWN
        rows["state"][rows["state"] > max(State)] = State.ISSUED
        states.append(State.ISSUED)
    if any_flags & CollectiveFlag.MARKED:
        _read_marks(rows, are_current=Capability.DEVICE_PROGRESS in rank.capabilities)
    if any_flags & CollectiveFlag.MARKED or State.ISSUED in states:
        _infer_states(rows, rank.progress)
    if any_flags & CollectiveFlag.REPLAYED:
        # The marks enclose the whole graph, and its computing must not count as communication.
        replayed = (rows["flags"] & CollectiveFlag.REPLAYED != 0) & (rows["state"] == State.DONE)
        rows["start"][replayed] = rows["end"][replayed] = UNKNOWN
    return rows


def as_they_were(rows: Rows, time: int) -> Rows:
    """Aborting a job breaks its connections, which ends the very waits that were the evidence."""
    rows = rows[rows["issued"] <= time]
    ended_later = rows["end"] > time
    rows["state"][ended_later], rows["end"][ended_later] = State.STARTED, UNKNOWN
    reached_later = (rows["start"] > time) & (rows["flags"] & CollectiveFlag.MARKED != 0)
    rows["state"][reached_later], rows["start"][reached_later] = State.QUEUED, UNKNOWN
    return rows


def _read_marks(rows: Rows, *, are_current: bool) -> None:
    """A call whose end has no mark stays ISSUED once the device has reached it."""
    marked = rows["flags"] & CollectiveFlag.MARKED != 0
    if not are_current:  # the device may have gone on since its last poll
        rows["state"][marked & (rows["state"] == State.STARTED)] = State.ISSUED
        return
    silent = marked & (rows["state"] == State.ISSUED)
    is_behind_another = rows["flags"] & CollectiveFlag.END_MARKED != 0
    queued = silent & ((rows["start"] <= 0) | is_behind_another)
    rows["state"][queued], rows["start"][queued] = State.QUEUED, UNKNOWN
    # A group runs its collectives in order.
    ordered = marked & ~is_message(rows)
    for group in np.unique(rows["group"][silent & ~queued & ordered]).tolist():
        in_group = ordered & (rows["group"] == group)
        last_done = rows["seq"][in_group & (rows["state"] == State.DONE)].max(initial=0)
        rows["state"][in_group & silent & (rows["seq"] < last_done)] = State.DONE


def _infer_states(rows: Rows, progress: Mapping[int, Progress]) -> None:
    silent = (rows["state"] == State.ISSUED) & (rows["seq"] > 0)
    for group in np.unique(rows["group"][silent]).tolist():
        in_group = rows["group"] == group
        counted = progress.get(group, Progress(0))
        if counted.completed is not None:
            chosen = silent & in_group & ~is_message(rows)
            seq = rows["seq"][chosen]
            unfinished: Any = State.UNFINISHED
            if counted.started is not None:
                unfinished = np.where(seq <= counted.started, State.STARTED, State.QUEUED)
            rows["state"][chosen] = np.where(seq <= counted.completed, State.DONE, unfinished)
        else:
            # Where a backend reports starts on the CPU, one without a start is still in its queue.
            on_host = in_group & (rows["flags"] & CollectiveFlag.ON_DEVICE == 0)
            if (rows["start"][on_host & (rows["op"] != Op.MONITORED_BARRIER)] > 0).any():
                rows["state"][silent & on_host] = State.UNFINISHED


@functools.lru_cache(_CALLS_KEPT)
def _parse_call(text: bytes | None) -> Call:
    try:
        inputs, outputs, reduce_op, input_splits, output_splits = json.loads(text or b"")
        splits = [tuple(map(int, sizes)) for sizes in (input_splits, output_splits)]
        return Call(_tensors(inputs), _tensors(outputs), str(reduce_op), *splits)
    except (ValueError, TypeError, OverflowError, RecursionError):
        return Call()


def _tensors(run_lengths: Any) -> tuple[TensorSpec, ...]:
    tensors: list[TensorSpec] = []
    for dtype, shape, count in run_lengths:
        tensors += [TensorSpec(str(dtype), tuple(map(int, shape)))] * min(count, MOST_RANKS)
    return tuple(tensors)
