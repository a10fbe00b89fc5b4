"""torch's classes for capturing a device's work once and replaying it."""

import sys
from collections.abc import Callable
from typing import Any

from rankscope.core.capture.source import Source
from rankscope.core.capture.wrappers import wrap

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


def follow_captures(
    source: Source, begins: Callable[[Any], object], ends: Callable[[Any], object]
) -> None:
    """Both get the graph. A capture also ends if beginning or ending it raises."""

    def begin(graph: object, *_: object, **__: object) -> object:
        begins(graph)
        return graph

    graph_of, end = source.guard(lambda graph, *_, **__: graph), source.guard(ends)
    for graph_class in graph_classes():
        wrap(source, graph_class, "capture_begin", source.guard(begin), if_raised=end)
        wrap(source, graph_class, "capture_end", graph_of, end)


def is_capturing(device_module: Any) -> bool:
    """For a module such as `torch.cuda`: whether this thread's work goes into a graph."""
    ask = getattr(device_module, "is_current_stream_capturing", None)
    return ask is not None and bool(ask())
