"""Picks the format by the file's name, and replaces the file only once the trace is whole."""

import contextlib
import gzip
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, cast

from rankscope.core.errors import InputError, UsageError
from rankscope.core.inputs.reading import InputFile
from rankscope.core.model.run import Run
from rankscope_profiler.export.model import Writer
from rankscope_profiler.readers import kineto

_SUFFIXES = (".pftrace", ".json", ".json.gz")


def check_destination(path: str | os.PathLike[str]) -> None:
    target = Path(path)
    if not target.name.lower().endswith(_SUFFIXES):
        raise UsageError(f"{path}: end the name in .pftrace, or in .json or .json.gz for Chrome")
    if not os.path.isdir(target.parent):
        raise UsageError(f"{path}: the folder {target.parent} does not exist")
    if os.path.exists(target) and not os.path.isfile(target):
        raise UsageError(f"{path}: exists and is not a regular file")


@contextlib.contextmanager
def open_writer(path: str | os.PathLike[str], run: Run) -> Iterator[Writer]:
    check_destination(path)
    target = Path(os.path.realpath(path))
    if kineto.READER.name in run.formats and _is_torch_trace(target):
        raise UsageError(f"{path}: is a torch.profiler trace, which would be lost; pick a new name")
    partial = target.with_name(f".rankscope-{os.urandom(6).hex()}.partial")
    try:
        with partial.open("xb") as file, _writer(file, Path(path).name.lower()) as writer:
            yield writer
        partial.replace(target)
    except OSError as error:
        raise UsageError(f"{path}: cannot be written: {error.strerror or error}") from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


@contextlib.contextmanager
def _writer(file: BinaryIO, name: str) -> Iterator[Writer]:
    from rankscope_profiler.export.chrome_writer import ChromeWriter

    if name.endswith(".pftrace"):
        from rankscope_profiler.export.perfetto_writer import PerfettoWriter  # a slow import

        yield PerfettoWriter(file)
    elif name.endswith(".gz"):
        with gzip.GzipFile("", "wb", compresslevel=3, fileobj=file, mtime=0) as zipped:
            yield ChromeWriter(cast(BinaryIO, zipped))
    else:
        yield ChromeWriter(file)


def _is_torch_trace(path: Path) -> bool:
    file = InputFile(path, str(path))
    with contextlib.suppress(InputError):
        return kineto.READER.recognizes(file, file.head())
    return False
