"""Ranks as the user types them."""

import re
from collections.abc import Sequence

from rankscope.core.errors import UsageError
from rankscope.core.text import name_ranks

_RANGE = re.compile(r"(\d{1,9})(?:-(\d{1,9}))?", re.ASCII)


def parse_ranks(text: str, known: Sequence[int]) -> tuple[int, ...]:
    """Those of the known ranks that a list such as `0-3,7` names."""
    spans = []
    for part in re.sub(r"\s*-\s*", "-", text).replace(",", " ").split():
        match = _RANGE.fullmatch(part)
        if not match:
            raise UsageError(f"{part!r} is not a rank or a range such as 0-3")
        spans.append(range(int(match[1]), int(match[2] or match[1]) + 1))
    chosen = tuple(number for number in known if any(number in span for span in spans))
    if spans and not chosen:
        raise UsageError(f"The input has none of those; it has {name_ranks(known)}")
    return chosen
