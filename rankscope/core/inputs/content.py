"""A file's content, piece by piece, inflated if it is gzipped."""

import zlib
from collections.abc import Callable, Iterator
from typing import BinaryIO

from rankscope.core.errors import InputError
from rankscope.core.inputs.reading import InputFile

Advance = Callable[[int], None]

_PIECE = 1 << 19
_MOST_EXPANSION = 500  # traces shrink 10 to 40 times, and a log of repeated lines far more
_EXPANSION_COUNTS_FROM = 64 << 20
_GZIP_MAGIC = b"\x1f\x8b"


class DamagedContentError(InputError):
    """What came before it is good."""


def read_pieces(file: InputFile, advance: Advance = lambda count: None) -> Iterator[bytes]:
    """Tells `advance` of each count of bytes that it takes from the disk."""
    try:
        with file.path.open("rb") as stream:
            blocks = _blocks(stream, advance)
            yield from _inflated(blocks, file.name) if file.gzipped else blocks
    except OSError as error:
        raise InputError(file.name, error.strerror or str(error)) from error


def _blocks(stream: BinaryIO, advance: Advance) -> Iterator[bytes]:
    while block := stream.read(_PIECE):
        advance(len(block))
        yield block


def _inflated(blocks: Iterator[bytes], name: str) -> Iterator[bytes]:
    """Unlike the gzip module, it gives every byte that a file cut short still holds."""
    inflater = zlib.decompressobj(31)
    taken = given = 0
    for block in blocks:
        taken += len(block)
        while True:
            if inflater.eof:
                if not block or not _GZIP_MAGIC.startswith(block[:2]):
                    break  # padding, or the next member has not arrived
                inflater = zlib.decompressobj(31)
            try:
                piece = inflater.decompress(block, _PIECE)
            except zlib.error as error:
                raise DamagedContentError(name, f"damaged gzip data ({error})") from error
            given += len(piece)
            if given > max(_EXPANSION_COUNTS_FROM, taken * _MOST_EXPANSION):
                raise InputError(name, f"expands over {_MOST_EXPANSION} times, which is the limit")
            block = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
            if piece:
                yield piece
            elif not block:
                break
