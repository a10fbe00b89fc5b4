"""A file's content as text."""

import codecs
import itertools
import json
from collections.abc import Iterable, Iterator

from rankscope.core.inputs.reading import Advance

__all__ = ["Advance", "decoded", "decoded_pieces"]


def decoded_pieces(pieces: Iterable[bytes]) -> Iterator[str]:
    """As a browser reads text: UTF-8, or what a byte order mark says. Bad bytes become U+FFFD."""
    pieces = iter(pieces)
    first = next(pieces, b"")
    return codecs.iterdecode(
        itertools.chain([first], pieces), json.detect_encoding(first), "replace"
    )


def decoded(content: bytes) -> str:
    return "".join(decoded_pieces([content]))
