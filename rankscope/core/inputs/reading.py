"""What a reader is, and what it is handed."""

import functools
import gzip
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, cast

from rankscope.core.errors import InputError
from rankscope.core.model.run import Run

HEAD_BYTES = 64 << 10


@dataclass(frozen=True)
class InputFile:
    path: Path
    """A regular file that stays in place for as long as the `Run` lives."""
    name: str
    """What messages call it: the path as given, `archive/member`, or `stdin`."""
    named_by_user: bool = False
    """It was given by itself, and not just found in a folder."""

    @functools.cached_property
    def gzipped(self) -> bool:
        with self.path.open("rb") as file:
            return file.read(2) == b"\x1f\x8b"

    def open(self) -> BinaryIO:
        """Its content, decompressed."""
        return cast(BinaryIO, gzip.open(self.path) if self.gzipped else self.path.open("rb"))

    def head(self) -> bytes:
        """The start of its content, also where a compressed file is cut short."""
        try:
            with self.path.open("rb") as file:
                start = file.read(HEAD_BYTES)
            return zlib.decompressobj(31).decompress(start, HEAD_BYTES) if self.gzipped else start
        except OSError as error:
            raise InputError(self.name, error.strerror or str(error)) from error
        except zlib.error as error:
            raise InputError(self.name, f"damaged gzip data ({error})") from error


@dataclass(frozen=True)
class ReadOptions:
    attempt: str | None = None
    progress: Callable[[str, int, int], None] = lambda what, done, total: None
    """Any thread may call it, with any unit."""


@dataclass(frozen=True)
class Reader:
    name: str
    """Such as "Flight Recorder dump"."""
    precedence: int
    """Lower numbers are asked first and read first. Later readers only add what is missing."""
    recognizes: Callable[[InputFile, bytes], bool]
    """Decides by the file's `head`, never by its name."""
    read: Callable[[Sequence[InputFile], Run, ReadOptions], None]
    """Adds all of its files to the run.

    It reports a bad file among good ones with `Run.leave_out`. It raises `InputError` if none
    is usable, and must then leave the run as it was.
    """
