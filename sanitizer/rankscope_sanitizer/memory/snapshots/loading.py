"""Adds the newest snapshot of each rank to the run."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rankscope.core.errors import InputError
from rankscope.core.inputs.each_file import in_processes
from rankscope.core.inputs.reading import Advance, InputFile, ReadOptions
from rankscope.core.inputs.unpickling import read_whole, unpickle
from rankscope.core.model.run import Rank, Run
from rankscope.core.model.tables import MEMORY, UNKNOWN, Rows
from rankscope_sanitizer.memory.snapshot_content import Malformed, StackDecoder, sort_by_device
from rankscope_sanitizer.memory.snapshots.naming import numbers_in, ranks_of_files
from rankscope_sanitizer.memory.snapshots.replay import Replay
from rankscope_sanitizer.memory.states import DeviceSnapshot


@dataclass(frozen=True)
class _Snapshot:
    name: str
    rows: Rows
    devices: list[DeviceSnapshot]

    @property
    def main_device(self) -> int:
        return max(self.devices, key=lambda one: one.peak.allocated).end.device

    @property
    def recency(self) -> tuple[int, list[int]]:
        return int(self.rows["time"].max()), numbers_in(self.name)


def read_snapshots(files: Sequence[InputFile], run: Run, options: ReadOptions) -> None:
    snapshots, problems = in_processes(_load, files, "Reading memory snapshots", options)
    if not snapshots:
        raise problems[0]
    for error in problems:
        run.leave_out(error.name, error.cause)
    snapshots.sort(key=lambda one: one.recency, reverse=True)
    names, devices = [one.name for one in snapshots], [one.main_device for one in snapshots]
    read_for: dict[int, str] = {}
    for snapshot, number in zip(snapshots, ranks_of_files(names, devices, run), strict=True):
        if number is None:
            run.leave_out(snapshot.name, "its rank is not known; put it in the name, as in rank3")
        elif number in read_for:
            run.leave_out(snapshot.name, f"{read_for[number]} is a later snapshot of rank {number}")
        else:
            read_for[number] = snapshot.name
            _add(snapshot, run.rank(number))


def _load(file: InputFile, _: Advance) -> _Snapshot:
    data = read_whole(file)
    decoder = StackDecoder()
    try:
        contents = sort_by_device(unpickle(data, file.name), most_items=len(data))
        replays = [Replay(device, content, decoder) for device, content in contents.items()]
        devices = [replay.snapshot() for replay in replays]
    except Malformed as error:
        raise InputError(file.name, f"the memory snapshot is damaged: {error}") from None
    if not devices:
        raise InputError(file.name, "the memory snapshot is empty: no GPU memory was in use")
    return _Snapshot(file.name, _by_time([replay.rows() for replay in replays]), devices)


def _add(snapshot: _Snapshot, rank: Rank) -> None:
    for device in snapshot.devices:
        rank.facts.add(device)
    known = rank.table(MEMORY)
    missing = snapshot.rows[~np.isin(snapshot.rows["device"], known["device"])]
    rank.provide(MEMORY.name, _by_time([known, missing]))
    process = rank.process
    if process.device is None and len(snapshot.devices) == 1:
        process.device = snapshot.main_device
    times = snapshot.rows["time"][snapshot.rows["time"] != UNKNOWN]
    if len(times) and process.started == process.last_seen == UNKNOWN:
        process.started, process.last_seen = int(times[0]), int(times[-1])


def _by_time(parts: list[Rows]) -> Rows:
    rows = np.concatenate(parts)
    return rows[np.argsort(rows["time"], kind="stable")]
