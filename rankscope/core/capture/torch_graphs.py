"""torch's classes for capturing a device's work once and replaying it."""

import sys
from typing import Any

_CLASSES = (
    ("torch.cuda.graphs", "CUDAGraph"),
    ("torch.xpu.graphs", "XPUGraph"),
    ("torch.mtia.mtia_graph", "MTIAGraph"),
    ("torch.accelerator.graphs", "Graph"),
)


def graph_classes() -> list[Any]:
    """Those that this torch has. Each has `capture_begin`, `capture_end` and `replay`."""
    classes = (getattr(sys.modules.get(module), name, None) for module, name in _CLASSES)
    return [graph_class for graph_class in classes if graph_class is not None]


def is_capturing(device_module: Any) -> bool:
    """For a module such as `torch.cuda`: whether this thread's work goes into a graph."""
    ask = getattr(device_module, "is_current_stream_capturing", None)
    return ask is not None and bool(ask())
