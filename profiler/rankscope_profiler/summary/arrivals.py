"""Moved."""

from rankscope.core.timing.arrivals import arrivals as arrivals
