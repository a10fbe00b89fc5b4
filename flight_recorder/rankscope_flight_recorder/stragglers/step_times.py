"""Moved."""

from rankscope.core.timing.step_times import StepTimes as StepTimes
from rankscope.core.timing.step_times import step_times as step_times
