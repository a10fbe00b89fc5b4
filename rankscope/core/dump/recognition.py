"""Tells a dump from other files. Only an input that holds one imports what reads it."""

from collections.abc import Sequence

from rankscope.core.dump import layout
from rankscope.core.inputs.reading import InputFile, Reader, ReadOptions
from rankscope.core.model.run import Run


def _recognizes(file: InputFile, head: bytes) -> bool:
    # A process killed as it created its dump leaves only zeros, which the name must vouch for.
    is_blank = file.name.endswith(layout.DUMP_SUFFIX) and not any(head[:8])
    return head.startswith(layout.MAGIC) or is_blank


def _read(files: Sequence[InputFile], run: Run, options: ReadOptions) -> None:
    from rankscope.core.dump.reader import read_dumps

    read_dumps(files, run, options)


READER = Reader("rankscope dump", 0, _recognizes, _read)
