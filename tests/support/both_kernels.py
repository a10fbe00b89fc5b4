"""Records the same calls with the Python kernels and with the native ones, inside one job."""

import collections
import json
import os
import sys
from unittest import mock

import rankscope
from rankscope import sessions
from rankscope.core.model.collectives import POINT_TO_POINT
from rankscope_flight_recorder.capture import collectives
from rankscope_flight_recorder.capture.c10d.calls import CallWriter
from rankscope_flight_recorder.capture.c10d.kernels import KERNELS

ROUNDS = 3


def record_with_both(calls, rank):
    """`calls(round)` makes them. Notes which operators Python saw in the last round."""
    os.environ["RANKSCOPE_DISABLE"] = "watcher"
    sessions.end()  # that of `rankscope run`
    seen = {}
    for kind in ("python", "native"):
        prepare = collectives.prepare_native_kernels if kind == "native" else lambda: False
        with (
            mock.patch.object(collectives, "prepare_native_kernels", prepare),
            rankscope.profile(kind, detail="off") as recording,
        ):
            assert KERNELS.are_native == (kind == "native")
            for number in range(ROUNDS):
                with mock.patch.object(CallWriter, "id_of", _noting(names := [])):
                    calls(number)
                recording.step()
            seen[kind] = collections.Counter(names)
    sys.stdout.write(json.dumps([rank, seen]) + "\n")


def _noting(names, id_of=CallWriter.id_of):
    def note_and_write(writer, operator, *arguments):
        names.append(operator.name)
        return id_of(writer, operator, *arguments)

    return note_and_write


def seen_by_python(job):
    return dict(map(json.loads, job.stdout.splitlines()))


def rows_of(job, kind, rank):
    """All but times, threads and where each group's numbers began."""
    run = rankscope.load(job.script.parent / kind)
    rows, first_numbers = [], {}
    for row in run.ranks[rank].collectives:
        group = run.groups[row["group"]]
        is_message = row["op"] in POINT_TO_POINT
        first = 0 if is_message or row["seq"] < 0 else first_numbers.setdefault(group, row["seq"])
        rows.append(
            {
                **{column: int(row[column]) for column in ("op", "peer", "tag", "step", "flags")},
                "seq": int(row["seq"] - first),
                "group": (group.name, group.members),
                "call": run.calls[row["call"]],
                "stack": run.stacks[row["stack"]],
            }
        )
    return rows
