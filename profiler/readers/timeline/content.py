"""A trace file's text, piece by piece, as UTF-8."""

import codecs
import itertools
import zlib
from collections.abc import Callable, Iterator
from typing import BinaryIO

from rankscope.core.errors import InputError
from rankscope.core.reading import InputFile

_PIECE = 1 << 19
_MOST_EXPANSION = 300  # real traces shrink 10 to 40 times
_EXPANSION_COUNTS_FROM = 256 << 20
_GZIP_MAGIC = b"\x1f\x8b"


class DamagedContentError(InputError):
    """What came before it is good."""


def as_utf8(start: bytes) -> bytes:
    return b"".join(_transcoded(iter([start])))


def read_pieces(file: InputFile, advance: Callable[[int], None]) -> Iterator[bytes]:
    """Tells `advance` of each count of bytes that it takes from the disk."""
    try:
        with file.path.open("rb") as stream:
            blocks = _blocks(stream, advance)
            yield from _transcoded(_inflated(blocks, file.name) if file.gzipped else blocks)
    except OSError as error:
        raise InputError(file.name, error.strerror or str(error)) from error


def _blocks(stream: BinaryIO, advance: Callable[[int], None]) -> Iterator[bytes]:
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
                raise InputError(name, f"expands over {_MOST_EXPANSION} times, which no trace does")
            block = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
            if piece:
                yield piece
            elif not block:
                break


def _transcoded(pieces: Iterator[bytes]) -> Iterator[bytes]:
    first = next(pieces, b"")
    encoding = {codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}.get(first[:2])
    if encoding is None and first[:2].count(0) == 1:
        encoding = "utf-16-le" if first[0] else "utf-16-be"
    if encoding is None:
        yield first.removeprefix(codecs.BOM_UTF8)
        yield from pieces
        return
    decoder = codecs.getincrementaldecoder(encoding)("replace")
    for piece in itertools.chain([first], pieces):
        yield decoder.decode(piece).encode()
