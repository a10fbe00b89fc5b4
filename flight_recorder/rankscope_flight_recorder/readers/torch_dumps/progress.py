"""How far each rank got in each group, also where its dump holds no entry of that group.

`pg_status` has those numbers, but under a pg_id that only an entry ties to a group. A wrong tie
would blame an innocent rank, so where none is sound, the rank's progress stays unknown.
"""

from collections.abc import Iterator, Mapping, Sequence

from rankscope.core.model.collectives import CollectiveFlag, Group, Progress, State
from rankscope.core.model.tables import Rows
from rankscope_flight_recorder.readers.torch_dumps.dump import Dump, Status
from rankscope_flight_recorder.readers.torch_dumps.groups import GroupKey, Groups, by_number
from rankscope_flight_recorder.readers.torch_dumps.rows import Draft


def find_progress(
    drafts: Mapping[Dump, Draft], groups: Groups, described: Mapping[GroupKey, Group]
) -> Iterator[tuple[int, GroupKey, Progress]]:
    dump_of_rank = {dump.rank: dump for dump in drafts}
    with_p2p = {groups.keys[dump][local] for dump in drafts for local in drafts[dump].with_p2p}
    shown: dict[GroupKey, dict[Dump, Progress]] = {key: {} for key in groups.users}
    for dump, draft in drafts.items():
        for local, key in enumerate(groups.keys[dump]):
            # In a group that also sends, the status may count sends instead.
            statuses = {} if key in with_p2p else dump.statuses or {}
            status = statuses.get(dump.groups[local].pg_id)
            if draft.issued[local] >= 0:
                status = status and _before_failure(status, draft.rows, local)
                shown[key][dump] = _progress(int(draft.issued[local]), status, _on_device(draft))
    for key, peers in shown.items():
        yield from ((dump.rank, key, progress) for dump, progress in peers.items())
        members = (dump_of_rank.get(rank) for rank in described[key].members)
        silent = [dump for dump in members if dump and dump not in groups.users[key]]
        pg_ids = {local.pg_id for local in groups.users[key].values()}
        plausible = _plausible_numbers(list(peers.values()))
        on_device = any(_on_device(drafts[dump]) for dump in peers)
        for dump in silent:
            if _shows_all_its_groups(dump):
                yield dump.rank, key, Progress(0, 0)
            elif key not in with_p2p and (status := _status(dump, key, pg_ids, plausible)):
                yield dump.rank, key, _progress(0, status, on_device)


def _before_failure(status: Status, rows: Rows, group: int) -> Status:
    """The watchdog counts a collective that it gave up on as completed."""
    numbers = rows["seq"][(rows["state"] == State.FAILED.value) & (rows["group"] == group)]
    numbers = numbers[numbers > 0]
    return status._replace(completed=min([status.completed, *(numbers - 1).tolist()]))


def _on_device(draft: Draft) -> bool:
    return bool(len(draft.rows) and draft.rows["flags"][0] & CollectiveFlag.ON_DEVICE.value)


def _progress(issued: int, status: Status | None, on_device: bool) -> Progress:
    if status is None:
        return Progress(issued)
    # gloo counts a collective that timed out as completed.
    completed = max(status.completed, 0) if on_device else None
    started = status.started if status.started > 0 else None
    return Progress(max(issued, status.enqueued), completed, started)


def _shows_all_its_groups(dump: Dump) -> bool:
    """Then the rank has never used a group in which it has no entry."""
    if dump.statuses is None:
        return dump.is_complete
    recording_was_on = bool(dump.configs or dump.groups)
    return recording_was_on and dump.statuses.keys() <= {local.pg_id for local in dump.groups}


def _plausible_numbers(peers: Sequence[Progress]) -> range:
    """A member's last number lies between what its peers completed and what they issued."""
    lowest = (peer.issued - 1 if peer.completed is None else peer.completed for peer in peers)
    return range(min(lowest, default=0), max((peer.issued for peer in peers), default=0) + 1)


def _status(dump: Dump, key: GroupKey, peers_pg_ids: set[int], plausible: range) -> Status | None:
    statuses = dump.statuses or {}
    if (pg_id := _pg_ids_by_order(dump).get(key.name)) is not None:
        return statuses[pg_id]
    untied = peers_pg_ids - {local.pg_id for local in dump.groups}
    found = [statuses[pg_id] for pg_id in untied if pg_id in statuses]
    found = [status for status in found if status.enqueued in plausible]
    return found[0] if len(found) == 1 else None


def _pg_ids_by_order(dump: Dump) -> dict[str, int]:
    """Numeric names and pg_ids both grow as groups are made, so complete lists of them pair up."""
    pg_ids = sorted(dump.statuses or ())
    if len(pg_ids) != len(dump.configs) or not all(map(str.isdigit, dump.configs)):
        return {}
    pairs = dict(zip(sorted(dump.configs, key=by_number), pg_ids, strict=True))
    return pairs if all(pairs.get(local.name) == local.pg_id for local in dump.groups) else {}
