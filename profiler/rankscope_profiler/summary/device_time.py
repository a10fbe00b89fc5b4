"""What a step and its phases take on the device, in every step and with no kernel traced."""

from dataclasses import dataclass

import numpy as np

from rankscope.core.model.columns import lengths, median
from rankscope.core.model.tables import UNKNOWN
from rankscope.core.timing.device_steps import device_steps
from rankscope_profiler.summary.activity import Activity


@dataclass(frozen=True)
class DeviceTime:
    """Means per step. They include whatever the device waited for."""

    count: int
    step_ns: int
    forward_ns: int | None
    backward_ns: int | None
    optimizer_ns: int | None
    lag_ns: int
    """The median time by which the device ends a step after the host."""


def device_time(activity: Activity) -> DeviceTime | None:
    steps = device_steps(activity.rank)
    steps = steps[np.isin(steps["step"], activity.steps.rows["step"][activity.steps.steady])]
    if not len(steps):
        return None
    has_phases = steps["backward"] != UNKNOWN
    # The first steps of a job that replays a graph are no sample of the later ones.
    if 2 * has_phases.sum() < len(steps):
        forward = backward = optimizer = None
    else:
        steps = steps[has_phases]
        phases = ("forward", "backward", "optimizer")
        forward, backward, optimizer = (int(steps[phase].mean()) for phase in phases)
    step_ns = int(lengths(steps).mean())
    return DeviceTime(len(steps), step_ns, forward, backward, optimizer, median(steps["lag"]))
