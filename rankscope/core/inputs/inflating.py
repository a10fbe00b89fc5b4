"""The one place where gzip is opened, with a limit on how far it may expand."""

import io
import zlib
from collections.abc import Callable, Generator, Iterator
from typing import NamedTuple

from rankscope.core.errors import InputError

GZIP_MAGIC = b"\x1f\x8b"
_PIECE = 1 << 19
_ZEROS = bytes(_PIECE)


class DamagedContentError(InputError):
    """What came before the damage is good."""


class Expansion(NamedTuple):
    """How much larger than its file the content may be."""

    most: int
    free_bytes: int
    counts_zeros: bool = True


STREAMED = Expansion(500, 64 << 20)  # traces shrink 10 to 40 times, and repeated lines far more
HELD_IN_MEMORY = Expansion(200, 8 << 20)
SPARSE = STREAMED._replace(counts_zeros=False)
"""For rankscope's dumps and archives of them, whose unused rings are zeros."""


def inflated(
    blocks: Iterator[bytes], name: str, limit: Expansion, piece_bytes: int = _PIECE
) -> Generator[bytes, None, None]:
    """Unlike the gzip module, it gives every byte that a file cut short still holds."""
    inflater = zlib.decompressobj(31)
    taken = given = 0
    for block in blocks:
        taken += len(block)
        while True:
            if inflater.eof:
                if not block or not GZIP_MAGIC.startswith(block[:2]):
                    break  # padding, or the next member has not arrived
                inflater = zlib.decompressobj(31)
            try:
                piece = inflater.decompress(block, piece_bytes)
            except zlib.error as error:
                raise DamagedContentError(name, f"damaged gzip data ({error})") from error
            if limit.counts_zeros or not _ZEROS.startswith(piece):
                given += len(piece)
            if given > max(limit.free_bytes, taken * limit.most):
                raise InputError(
                    name, f"expands over {limit.most} times, which is the limit; gunzip it first"
                )
            block = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
            if piece:
                yield piece
            elif not block:
                break


class PiecesAsStream(io.RawIOBase):
    """A file over content that can only be had from its start. Seeking back starts again."""

    def __init__(self, start: Callable[[], Generator[bytes, None, None]]) -> None:
        self._start = start
        self._pieces = start()
        self._piece = memoryview(b"")
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        part = self._take(len(buffer))
        buffer[: len(part)] = part
        return len(part)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        """Stops at the end of the content."""
        if whence != io.SEEK_SET:
            raise io.UnsupportedOperation("only positions from the start are known")
        if offset < self._position:
            self._pieces.close()
            self._pieces, self._piece, self._position = self._start(), memoryview(b""), 0
        while self._position < offset and self._take(offset - self._position):
            pass
        return self._position

    def close(self) -> None:
        self._pieces.close()
        super().close()

    def _take(self, size: int) -> memoryview:
        if not self._piece:
            self._piece = memoryview(next(self._pieces, b""))
        part, self._piece = self._piece[:size], self._piece[size:]
        self._position += len(part)
        return part
