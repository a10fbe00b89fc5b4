"""A rank's memory over the whole run, as curves for views to draw."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rankscope.core.model.tables import HOST_DEVICE, UNKNOWN, Rows
from rankscope_sanitizer.memory import tables
from rankscope_sanitizer.memory.history import History


@dataclass(frozen=True)
class Curve:
    name: str
    """Such as "host tensors", "GPU 0 allocated", "resident" or "descriptors"."""
    in_bytes: bool
    times: NDArray[np.int64]
    """Ascending and unevenly spaced. A lone point may be at UNKNOWN."""
    steps: NDArray[np.int64]
    values: NDArray[np.int64]


def memory_curves(history: History) -> tuple[Curve, ...]:
    """Tensors on each device first, then the process, then its DataLoader workers."""
    return (*_tensor_curves(history), *_process_curves(history), *_worker_curves(history))


def _tensor_curves(history: History) -> Iterable[Curve]:
    recent = history.rank.memory
    tracks = {key: track for key, *track in history.tracks(tables.DEVICE_TRACKS, "key")}
    for device in sorted(set(recent["device"].tolist()), key=lambda number: (number < 0, number)):
        rows = recent[recent["device"] == device]
        # The ring has only the latest steps; the thinned history supplies those before.
        older = history.rows[history.rows["time"] < rows["time"][0]]
        if device == HOST_DEVICE:
            older = older[older["tensors"] >= 0]
            levels = older["tensors"]
        else:
            older = older if device in tracks else older[:0]
            levels = np.interp(older["turn"], *tracks.get(device, ([0], [0])))
        yield Curve(
            "host tensors" if device == HOST_DEVICE else f"GPU {device} allocated",
            True,
            np.concatenate([older["time"], rows["time"]]),
            np.concatenate([older["step"], rows["step"]]),
            np.concatenate([levels.astype(np.int64), rows["allocated"]]),
        )
        if device != HOST_DEVICE:
            yield from _curve(f"GPU {device} reserved", True, rows, "reserved")


def _process_curves(history: History) -> Iterable[Curve]:
    yield from _curve("resident", True, history.rows, "resident")
    yield from _curve("shared memory", True, history.rows, "shared")
    yield from _curve("descriptors", False, history.rows, "descriptors")
    yield from _curve("threads", False, history.rows, "threads")


def _worker_curves(history: History) -> Iterable[Curve]:
    loaders = history.loaders()
    if not loaders or not len(history.rows):
        return
    rows = np.concatenate(loaders)
    turns, turn_of_row = np.unique(rows["turn"], return_inverse=True)
    yield Curve(
        "workers resident",
        True,
        np.array([history.time_at(turn) for turn in turns.tolist()], np.int64),
        np.array([history.step_at(turn) or 0 for turn in turns.tolist()], np.int64),
        np.bincount(turn_of_row, rows["resident"]).astype(np.int64),
    )


def _curve(name: str, in_bytes: bool, rows: Rows, column: str) -> Iterable[Curve]:
    rows = rows[rows[column] != UNKNOWN]
    if len(rows):
        yield Curve(name, in_bytes, rows["time"], rows["step"].astype(np.int64), rows[column])
