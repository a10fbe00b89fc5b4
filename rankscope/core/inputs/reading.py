"""What a reader is, and what it is handed."""

import contextlib
import functools
import io
import itertools
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from rankscope.core.errors import InputError
from rankscope.core.inputs.inflating import (
    GZIP_MAGIC,
    SPARSE,
    STREAMED,
    Expansion,
    PiecesAsStream,
    inflated,
)
from rankscope.core.model.run import Run

HEAD_BYTES = 64 << 10
_BLOCK_BYTES = 1 << 19

Advance = Callable[[int], None]


def _ignore(count: int) -> None:
    pass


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
        with contextlib.closing(self._blocks(_ignore, len(GZIP_MAGIC))) as blocks:
            return next(blocks, b"") == GZIP_MAGIC

    def pieces(
        self, advance: Advance = _ignore, limit: Expansion = STREAMED
    ) -> Generator[bytes, None, None]:
        """Its content, inflated if it is gzipped. `advance` hears of the bytes on the disk."""
        with contextlib.closing(self._blocks(advance, _BLOCK_BYTES)) as blocks:
            start = next(blocks, b"")
            content = itertools.chain([start], blocks)
            yield from (
                inflated(content, self.name, limit) if start.startswith(GZIP_MAGIC) else content
            )

    def open(self, limit: Expansion = SPARSE) -> BinaryIO:
        """The same content as a file. Gzip that is cut short just ends early."""
        if not self.gzipped:
            return self.path.open("rb")
        return io.BufferedReader(PiecesAsStream(lambda: self.pieces(limit=limit)))

    def head(self) -> bytes:
        """The start of its content."""
        blocks = self._blocks(_ignore, HEAD_BYTES)
        with contextlib.closing(blocks):
            start = next(blocks, b"")
            if not start.startswith(GZIP_MAGIC):
                return start
            pieces = inflated(itertools.chain([start], blocks), self.name, STREAMED, HEAD_BYTES)
            return io.BufferedReader(PiecesAsStream(lambda: pieces)).read(HEAD_BYTES)

    def _blocks(self, advance: Advance, size: int) -> Generator[bytes, None, None]:
        try:
            with self.path.open("rb") as stream:
                while block := stream.read(size):
                    advance(len(block))
                    yield block
        except OSError as error:
            raise InputError(self.name, error.strerror or str(error)) from error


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
