"""Tells how a text file is encoded, from its first bytes."""

import codecs
import itertools
from collections.abc import Iterator

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_SAMPLE = 1024


def encoding_of(head: bytes) -> str:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    # UTF-16 with no mark: of text that is mostly ASCII, every other byte is zero.
    even, odd = head[0:_SAMPLE:2].count(0), head[1:_SAMPLE:2].count(0)
    if max(even, odd) * 4 > len(head[:_SAMPLE]) and min(even, odd) * 8 < max(even, odd):
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8-sig"


def decoded(content: bytes) -> str:
    return content.decode(encoding_of(content), errors="replace")


def as_utf8(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """Without a byte order mark. What is UTF-8 already keeps its invalid bytes."""
    first = next(pieces, b"")
    encoding = encoding_of(first)
    if encoding == "utf-8-sig":
        yield first.removeprefix(codecs.BOM_UTF8)
        yield from pieces
        return
    decoder = codecs.getincrementaldecoder(encoding)("replace")
    for piece in itertools.chain([first], pieces):
        yield decoder.decode(piece).encode()
