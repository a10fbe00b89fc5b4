"""Reads the SQLite exports of Nsight Systems."""

import re
from collections.abc import Sequence

from rankscope.core.inputs.reading import InputFile, Reader, ReadOptions
from rankscope.core.model.run import Run

SQLITE_MAGIC = b"SQLite format 3\0"
_REPORT_MAGIC = b"NVIDIA Tegra Profiler Report"
_OWN_TABLE = re.compile(rb"StringIds|CUPTI_ACTIVITY_KIND_|NVTX_EVENTS|ENUM_NSYS_EVENT")


def _recognizes(file: InputFile, head: bytes) -> bool:
    if not head.startswith(SQLITE_MAGIC):
        return head.startswith(_REPORT_MAGIC)
    from rankscope_profiler.readers.nsight.database import is_export

    return _OWN_TABLE.search(head) is not None or is_export(file)


def _read(files: Sequence[InputFile], run: Run, options: ReadOptions) -> None:
    from rankscope_profiler.readers.nsight.loading import read_exports

    read_exports(files, run, options)


READER = Reader("Nsight Systems export", 30, _recognizes, _read)
