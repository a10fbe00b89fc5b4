"""Hides from the checks what torch runs only to learn shapes."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from rankscope._native import values
from rankscope.core.capture.import_hook import hide_this_frame, when_imported
from rankscope.core.capture.source import Source
from rankscope.core.capture.wrappers import never_compile

_STAGES = "torch.distributed.pipelining.stage"
_DRY_RUNS = ("_forward_metadata_inference", "_backward_metadata_inference", "_shape_inference")


def hide_dry_runs(source: Source) -> None:
    """A pipeline stage first runs on uninitialised memory, which differs and may hold NaN."""

    def wrap_stage() -> None:
        stage = sys.modules[_STAGES].PipelineStage
        for name in _DRY_RUNS:
            if original := vars(stage).get(name):
                wrapper = _unobserved(original)
                never_compile(source, wrapper)
                source.patch(stage, name, wrapper)

    source.on_stop(when_imported(_STAGES, source.guard(wrap_stage)))


def _unobserved(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            return values.unobserved(functools.partial(original, *args, **kwargs))
        except BaseException as error:
            hide_this_frame(error)
            raise

    return wrapper
