"""Reads the dumps of PyTorch's Flight Recorder, as pickles or JSON."""

import re
from collections.abc import Sequence

from rankscope.core.inputs.content import decoded
from rankscope.core.inputs.reading import InputFile, Reader, ReadOptions
from rankscope.core.inputs.unpickling import is_pickle, pickle_mentions, refuse_code
from rankscope.core.model.run import Run

# A profiler trace has a `pg_config` too, but there it is a list.
_JSON_KEYS = re.compile(r'"profiling_name"\s*:|"pg_(config|status)"\s*:\s*\{')


def _recognizes(file: InputFile, head: bytes) -> bool:
    if not is_pickle(head):
        text = decoded(head).lstrip()
        opens_json = text.startswith("{") or re.match(r"\[\s*\{", text) is not None
        return opens_json and '"traceEvents"' not in text and _JSON_KEYS.search(text) is not None
    if pickle_mentions(head, "pg_config", "profiling_name"):
        return True
    # No reader takes such a pickle, and the user should hear why.
    refuse_code(head, file.name)
    return False


def _read(files: Sequence[InputFile], run: Run, options: ReadOptions) -> None:
    from rankscope_flight_recorder.readers.torch_dumps.assembly import read_dumps

    read_dumps(files, run, options)


READER = Reader("Flight Recorder dump", 10, _recognizes, _read)
