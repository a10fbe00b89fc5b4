"""Picks the format by the file's name, and replaces nothing but an earlier export."""

import contextlib
import gzip
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, cast

from rankscope.core.errors import InputError, UsageError
from rankscope.core.inputs.paths import Inputs
from rankscope.core.inputs.reading import InputFile
from rankscope.core.model.run import Run
from rankscope.core.scratch import private_file
from rankscope_profiler.export.model import Writer

_SUFFIXES = (".pftrace", ".json", ".json.gz")
_JSON_MARKS = b'{"exportedBy":"rankscope"', b'{"exporter":"rankscope"'
_PERFETTO_MARK = b"\x0a\x0c\xfa\x7f\x09rankscope"  # a packet with only field 2047, which is unused


def check_destination(path: str | os.PathLike[str]) -> None:
    target = Path(path)
    if not target.name.lower().endswith(_SUFFIXES):
        raise UsageError(f"{path}: end the name in .pftrace, or in .json or .json.gz for Chrome")
    if not os.path.isdir(target.parent):
        raise UsageError(f"{path}: the folder {target.parent} does not exist")
    if not os.path.lexists(target):
        return
    if target.is_symlink() or not target.is_file():
        raise UsageError(f"{path}: exists and is not a regular file; choose another name")
    if not _is_earlier_export(target):
        raise UsageError(f"{path}: exists and is not an earlier export; choose another name")


@contextlib.contextmanager
def open_writer(path: str | os.PathLike[str], run: Run) -> Iterator[Writer]:
    with open_output(path, run) as file, _writer(file, Path(path).name.lower()) as writer:
        yield writer


@contextlib.contextmanager
def open_output(path: str | os.PathLike[str], run: Run) -> Iterator[BinaryIO]:
    check_destination(path)
    target = Path(path)
    exists = target.exists()
    named = [file for inputs in run.facts.of(Inputs) for file in inputs.files if file.named_by_user]
    if exists and any(os.path.realpath(file.path) == os.path.realpath(target) for file in named):
        raise UsageError(f"{path}: is one of the inputs; choose another name")
    try:
        with private_file(target, replace=exists) as file:
            yield file
    except OSError as error:
        raise UsageError(f"{path}: cannot be written: {error.strerror or error}") from error


@contextlib.contextmanager
def _writer(file: BinaryIO, name: str) -> Iterator[Writer]:
    from rankscope_profiler.export.chrome_writer import ChromeWriter

    if name.endswith(".pftrace"):
        from rankscope_profiler.export.perfetto_writer import PerfettoWriter  # a slow import

        file.write(_PERFETTO_MARK)
        yield PerfettoWriter(file)
    elif name.endswith(".gz"):
        with gzip.GzipFile("", "wb", compresslevel=3, fileobj=file, mtime=0) as zipped:
            yield ChromeWriter(cast(BinaryIO, zipped))
    else:
        yield ChromeWriter(file)


def _is_earlier_export(path: Path) -> bool:
    with contextlib.suppress(InputError):
        return InputFile(path, str(path)).head().startswith((*_JSON_MARKS, _PERFETTO_MARK))
    return False
