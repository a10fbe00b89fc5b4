"""How far a rank's device has come, from the marks on its streams."""

from dataclasses import dataclass

import numpy as np

from rankscope.core.model.device_marks import MarkKind
from rankscope.core.model.frames import Stack
from rankscope.core.model.process import Capability
from rankscope.core.model.run import Rank, Run
from rankscope.core.model.tables import DEVICE_MARKS, UNKNOWN
from rankscope_flight_recorder.verdict.standing.activity import main_stack


@dataclass(frozen=True)
class DevicePosition:
    moved_at: int
    """When it last reached a mark, or was given work after being idle."""
    step: int
    busy_streams: int
    """Of those on which the host queues work, how many have some left."""
    queued_after: Stack
    queued_before: Stack
    """The work that the device is at was queued between these two."""


def device_position(run: Run, rank: Rank) -> DevicePosition | None:
    """None unless the device is followed."""
    if Capability.DEVICE_PROGRESS not in rank.capabilities:
        return None
    marks = rank.table(DEVICE_MARKS, keep=False)
    last_reached = int(marks["reached"].max(initial=UNKNOWN))
    marks = marks[marks["kind"] != MarkKind.BACKEND_END]
    pending = marks[marks["reached"] < 0]
    if not len(pending):
        return DevicePosition(last_reached, rank.process.step, 0, (), ())
    # Other streams wait for the one with the oldest work, seldom the other way round.
    on_stream = marks[marks["stream"] == pending["stream"][0]]
    by_host = on_stream[on_stream["kind"] != MarkKind.PROBE]
    passed, ahead = by_host[by_host["reached"] > 0], by_host[by_host["reached"] < 0]
    steps = np.concatenate([passed["step"][-1:], pending["step"][:1]])
    return DevicePosition(
        moved_at=max(last_reached, int(pending["queued"][0])),
        step=int(steps[0]),
        busy_streams=len(np.unique(pending["stream"])),
        queued_after=run.stacks[passed["stack"][-1]] if len(passed) else (),
        queued_before=run.stacks[ahead["stack"][0]] if len(ahead) else main_stack(rank),
    )
