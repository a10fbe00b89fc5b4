"""Reads the traces of torch.profiler, and of the autograd profiler before it."""

import re
from collections.abc import Sequence

from rankscope.core.errors import InputError
from rankscope.core.inputs.content import decoded, decoded_pieces
from rankscope.core.inputs.reading import HEAD_BYTES, InputFile, Reader, ReadOptions
from rankscope.core.model.run import Run

_OBJECT = re.compile(r'\s*\{\s*"')
_OUR_EXPORT = re.compile(r'\s*\{\s*"exportedBy":\s*"rankscope')
_TRACE_KEY = re.compile(
    r'"(traceEvents|deviceProperties|computeProperties)"\s*:\s*\[|"distributedInfo"\s*:\s*\{'
)
_EVENT_LIST = re.compile(r'\s*\[\s*\{.{0,8192}?"ph"\s*:\s*"', re.DOTALL)
_MOST_LEADING_METADATA = 4 << 20


def _recognizes(file: InputFile, head: bytes) -> bool:
    text = decoded(head)
    if not _OBJECT.match(text) or _OUR_EXPORT.match(text):
        return _EVENT_LIST.match(text) is not None
    if _TRACE_KEY.search(text) or len(head) < HEAD_BYTES:
        return _TRACE_KEY.search(text) is not None
    # Tools put metadata of their own in front of the profiler's.
    text = ""
    try:
        for piece in decoded_pieces(file.pieces()):
            text += piece
            if len(text) >= _MOST_LEADING_METADATA:
                break
    except InputError:
        pass  # what came before the damage decides
    return _TRACE_KEY.search(text) is not None


def _read(files: Sequence[InputFile], run: Run, options: ReadOptions) -> None:
    from rankscope_profiler.readers.kineto.loading import read_traces

    read_traces(files, run, options)


READER = Reader("torch.profiler trace", 20, _recognizes, _read)
