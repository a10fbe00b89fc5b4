"""Stack samples as flame graphs, in the format of https://www.speedscope.app."""

import json
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np

from rankscope.core.errors import UsageError
from rankscope.core.model import tables
from rankscope.core.model.columns import rows_by_key
from rankscope.core.model.frames import Frame
from rankscope.core.model.run import Rank, Run
from rankscope.core.model.tables import SAMPLE_PERIOD_NS, Rows
from rankscope.core.model.workers import WORKER_SAMPLES
from rankscope_profiler.export.model import valid_text
from rankscope_profiler.export.selection import Selection
from rankscope_profiler.export.tracks import thread_label
from rankscope_profiler.summary.activity import Activity
from rankscope_profiler.summary.python_time import python_samples

SUFFIX = ".speedscope.json"
_SCHEMA = "https://www.speedscope.app/file-format-schema.json"


def write_speedscope(run: Run, selection: Selection, file: BinaryIO) -> int:
    """Returns the number of samples."""
    frames: dict[Frame, int] = {}
    profiles, count = [], 0
    for rank in selection.ranks:
        for name, rows, period_ns in _sample_sets(run, rank, selection):
            rows = rows[rows["count"] > 0]
            if len(rows):
                profiles.append(
                    _profile(run, f"rank {rank.number}: {name}", rows, period_ns, frames)
                )
                count += int(rows["count"].sum())
    if not profiles:
        raise UsageError("a flame graph needs stack samples, and the input has none in those steps")
    described = [
        {"name": valid_text(str(frame)), "file": valid_text(frame.file), "line": frame.line}
        for frame in frames
    ]
    content = {"$schema": _SCHEMA, "shared": {"frames": described}, "profiles": profiles}
    file.write(json.dumps({"exporter": "rankscope"} | content, separators=(",", ":")).encode())
    return count


def _sample_sets(run: Run, rank: Rank, selection: Selection) -> Iterator[tuple[str, Rows, int]]:
    """The training thread comes first, since speedscope opens the first."""
    activity = Activity(run, rank, selection.steps)
    rows = selection.choose(rank, tables.SAMPLES).rows
    threads = dict(rows_by_key(rows["thread"]))
    training = threads.pop(activity.main_thread, np.zeros(0, int))
    yield "training thread", rows[training], SAMPLE_PERIOD_NS
    in_python = python_samples(activity)
    yield "Python outside operators", in_python.rows, in_python.period_ns
    for thread, indexes in threads.items():
        yield thread_label(rank, thread), rows[indexes], SAMPLE_PERIOD_NS
    yield "DataLoader workers", selection.choose(rank, WORKER_SAMPLES).rows, SAMPLE_PERIOD_NS


def _profile(
    run: Run, name: str, rows: Rows, period_ns: int, frames: dict[Frame, int]
) -> dict[str, Any]:
    outermost_first = {
        stack: [frames.setdefault(frame, len(frames)) for frame in reversed(run.stacks[stack])]
        for stack in np.unique(rows["stack"]).tolist()
    }
    weights = [count * period_ns for count in rows["count"].tolist()]
    return {
        "type": "sampled",
        "name": valid_text(name),
        "unit": "nanoseconds",
        "startValue": 0,
        "endValue": sum(weights),
        "samples": [outermost_first[stack] for stack in rows["stack"].tolist()],
        "weights": weights,
    }
