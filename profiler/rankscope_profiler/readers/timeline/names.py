"""What the names that torch gives to its ranges say about them."""

import re

from rankscope.core.model.tables import SpanKind
from rankscope_profiler.readers.timeline.collective_arguments import BACKEND_RANGE

_STEP = re.compile(r"ProfilerStep#(\d{1,9})", re.ASCII)
_BACKWARD = re.compile(
    r"autograd::engine::evaluate_function: |torch::autograd::|(?!aten::)[\w:]+Backward\w{0,9}$"
)
_SPAN_KINDS = (
    (re.compile(r"Optimizer\.(step|zero_grad)#"), SpanKind.OPTIMIZER),
    (re.compile(r"enumerate\(DataLoader\)#"), SpanKind.DATA_LOADER),
    (re.compile(r"(_compile\S*compile_inner|entire_frame_compile)\b"), SpanKind.COMPILE),
    (re.compile(r"Python GC$"), SpanKind.GARBAGE_COLLECTION),
    (BACKEND_RANGE, SpanKind.USER),
)


def step_number(name: str) -> int | None:
    match = _STEP.fullmatch(name)
    return int(match[1]) if match else None


def kind_of(name: str, otherwise: SpanKind) -> SpanKind:
    """Early traces and NVTX put operators and annotations into one category."""
    if step_number(name) is not None:
        return SpanKind.USER
    for pattern, kind in _SPAN_KINDS:
        if pattern.match(name):
            return kind
    is_backward = otherwise is SpanKind.OPERATOR and _BACKWARD.match(name)
    return SpanKind.BACKWARD if is_backward else otherwise
