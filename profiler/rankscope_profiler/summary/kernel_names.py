"""Moved to core."""

from rankscope.core.model.kernel_names import readable

__all__ = ["readable"]
