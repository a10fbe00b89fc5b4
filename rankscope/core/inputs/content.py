"""A file's content as text."""

from collections.abc import Iterable, Iterator

import webencodings  # type: ignore[import-untyped]

from rankscope.core.inputs.reading import Advance

__all__ = ["Advance", "decoded", "decoded_pieces"]


def decoded_pieces(pieces: Iterable[bytes]) -> Iterator[str]:
    """As a browser reads text: UTF-8, or what a byte order mark says. Bad bytes become U+FFFD."""
    texts: Iterator[str] = webencodings.iter_decode(pieces, webencodings.UTF8)[0]
    return texts


def decoded(content: bytes) -> str:
    return "".join(decoded_pieces([content]))
