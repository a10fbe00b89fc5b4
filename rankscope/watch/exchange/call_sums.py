"""Finds a mismatch that a job survives, from the sums of calls that each dump keeps."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from rankscope.core.dump.collectives import read_groups
from rankscope.core.dump.recorded_process import RecordedProcess
from rankscope.core.model.columns import rows_by_key
from rankscope.core.model.lookalikes import Lookalikes
from rankscope.core.model.run import Run
from rankscope.core.model.tables import Rows
from rankscope.watch.exchange.messages import CallSum
from rankscope.watch.local_ranks import LocalRank
from rankscope_flight_recorder.witnesses.places import group_key

_COLUMNS = {"seq": "i8", "coverage": "u8", "sum": "u8", "group": "u4"}
# Hosts look at different moments. The faster the job, the coarser the round at which they meet.
_ROUNDS = (16, 256, 4096)
_OF_A_SIDE = 16


class Conflict(NamedTuple):
    group: int
    seq: int
    sides: list[list[int]]

    @property
    def voices(self) -> int:
        return sum(map(len, self.sides))

    def witnesses(self, most: int) -> list[int]:
        sides = sorted(self.sides, key=len, reverse=True)
        ranks = [side[nth] for nth in range(_OF_A_SIDE) for side in sides if side[nth:]]
        return sorted(ranks[:most])

    def lookalikes(self, run: Run) -> Lookalikes:
        """The sums hold neither shapes nor lines, which only the controls can vouch for."""
        witness_of, controls = {}, {}
        for side in self.sides:
            if read := [rank for rank in side if rank in run.ranks]:
                witness_of.update({rank: read[0] for rank in side if rank not in run.ranks})
                controls.update(dict.fromkeys(read[1:], read[0]))
        indexes = [at for at, group in enumerate(run.groups) if group_key(group) == self.group]
        return Lookalikes(
            in_group=dict.fromkeys(indexes, witness_of),
            compared_until=dict.fromkeys(indexes, self.seq),
            controls=controls,
        )


def call_sums(ranks: Mapping[int, LocalRank]) -> list[CallSum]:
    processes = {number: RecordedProcess.at(rank.path) for number, rank in ranks.items()}
    run = Run()
    group_ids = read_groups(processes, run)
    ranks_with: dict[tuple[int, int, int, int], list[int]] = {}
    for number, process in processes.items():
        # With a second world, each host would number the groups in its own way.
        for local_id, *point in _newest_sums(process) if len(process.worlds) == 1 else ():
            group = run.groups[group_ids[number].get(local_id, 0)]
            if group.comparable_from == 0:
                seq, coverage, total = point
                ranks_with.setdefault((group_key(group), seq, coverage, total), []).append(number)
    return [CallSum(*point, numbers) for point, numbers in ranks_with.items()]


def conflicts_among(sums: Iterable[CallSum]) -> dict[int, Conflict]:
    """For each group, the one on which the most ranks have a say."""
    ranks_with: dict[tuple[int, int, int], dict[int, list[int]]] = {}
    for each in sums:
        sides = ranks_with.setdefault((each.group, each.seq, each.coverage), {})
        sides.setdefault(each.total, []).extend(each.ranks)
    conflicts = [
        Conflict(group, seq, list(sides.values()))
        for (group, seq, _), sides in ranks_with.items()
        if len(sides) > 1
    ]
    conflicts.sort(key=lambda conflict: conflict.voices)
    return {conflict.group: conflict for conflict in conflicts}


def _newest_sums(process: RecordedProcess) -> Iterator[tuple[int, int, int, int]]:
    chosen: list[Rows] = []
    milestones = process.dump.records("digests", **_COLUMNS)
    chosen += [milestones[rows[-2:]] for _, rows in rows_by_key(milestones["group"])]
    recent = process.dump.records("digests/recent", **_COLUMNS)
    for _, rows in rows_by_key(recent["group"]):
        for length in _ROUNDS:
            rounds = recent["seq"][rows] // length
            chosen.append(recent[rows[np.flatnonzero(np.diff(rounds, prepend=0))[-1:]]])
    yield from {
        row for rows in chosen for row in rows[["group", "seq", "coverage", "sum"]].tolist()
    }
