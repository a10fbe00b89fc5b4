"""What a rank left open, line by line, and whose doing that is."""

import re
from dataclasses import dataclass

import numpy as np

from rankscope.core.model.frames import Frame, Stack, user_frame
from rankscope.core.model.process import Fate
from rankscope.core.model.run import Rank, Run
from rankscope.core.model.tables import Table
from rankscope_sanitizer.memory.growth import Growth
from rankscope_sanitizer.memory.history import History
from rankscope_sanitizer.memory.tables import HOST_TRACKS
from rankscope_sanitizer.resources.kinds import ResourceKind

RESOURCES = Table(
    "resources",
    np.dtype(
        [
            ("open", "<i8"),
            ("implicit", "<i8"),  # cleaned up only by a finalizer
            ("key", "<i4"),  # in RESOURCE_TRACKS
            ("kind", "<i4"),  # ResourceKind
            ("stack", "<i4"),
            ("example", "<i4"),
            ("first_step", "<i4"),
            ("last_step", "<i4"),
        ]
    ),
)
RESOURCE_TRACKS = Table("resource_tracks", HOST_TRACKS.dtype)
LEAST_GROWTH = {"descriptors": 12, "threads": 8}

# These hand the resource to their caller. Any other library keeps it, and has to close it.
_HANDS_IT_OVER = re.compile(
    r"/python[\d.]*t?/(bz2|codecs|gzip|lzma|os|pathlib(/\w+)?|shelve|socket|ssl|tarfile|tempfile"
    r"|threading|zipfile(/\w+)?|multiprocessing/shared_memory)\.py$|^<frozen (os|codecs)>"
    r"|/torch/distributed/(distributed_c10d|c10d_logger)\.py$"
)


@dataclass(frozen=True)
class Leftover:
    history: History
    kind: ResourceKind
    stack: Stack
    example: str
    open: int
    implicit: int
    steps: tuple[int, int]
    """Those at which the first and the last were made."""
    growth: Growth | None

    @property
    def rank(self) -> Rank:
        return self.history.rank

    @property
    def frame(self) -> Frame | None:
        return user_frame(self.stack)

    @property
    def is_users(self) -> bool:
        owners = (frame for frame in self.stack if not _HANDS_IT_OVER.search(frame.file))
        return next((frame.is_user_code for frame in owners), False)

    @property
    def left_at_exit(self) -> int:
        """A rank that failed or still runs has had no chance to close anything."""
        return self.open if has_finished(self.rank) else 0


def has_finished(rank: Rank) -> bool:
    return rank.ending.fate is Fate.EXITED and not rank.ending.exit_code


def leftovers_of(run: Run, history: History) -> list[Leftover]:
    rows = history.rank.table(RESOURCES)
    growing = history.growing(RESOURCE_TRACKS, "key")
    is_left = (rows["open"] > 0) | (rows["implicit"] > 0) | np.isin(rows["key"], list(growing))
    rows = rows[is_left & np.isin(rows["kind"], list(ResourceKind))]
    return [
        Leftover(
            history,
            ResourceKind(row["kind"]),
            tuple(one for one in run.stacks[row["stack"]] if not _is_importlib(one)),
            run.strings[row["example"]],
            int(row["open"]),
            int(row["implicit"]),
            steps=(int(row["first_step"]), int(row["last_step"])),
            growth=growing.get(int(row["key"])),
        )
        for row in rows
    ]


def import_chain(stack: Stack) -> list[Frame]:
    """The import statements that were running, outermost first. Empty outside an import."""
    modules = [index for index, frame in enumerate(stack) if frame.function == "<module>"]
    launched = ("runpy", "spawn.py")
    importers = [
        stack[index + 1]
        for index in modules
        if index + 1 < len(stack) and not any(name in stack[index + 1].file for name in launched)
    ]
    return [*reversed(importers), stack[modules[0]]] if importers else []


def _is_importlib(frame: Frame) -> bool:
    return frame.file.startswith("<frozen importlib") or "/importlib/" in frame.file
