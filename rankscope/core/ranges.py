"""Lists of ranks or steps, as the user types them or passes them to the API."""

import operator
import re
from collections.abc import Iterable

from rankscope.core.errors import UsageError

_RANGE = re.compile(r"(\d{1,9})(?:-(\d{1,9}))?", re.ASCII)
_MOST_NUMBERS = 10_000_000


def parse_ranges(text: str) -> list[range]:
    """`0-3,7` or `0-3 7`. A range includes both of its ends."""
    ranges = []
    for part in re.split(r"\s*,\s*|\s+", re.sub(r"\s*-\s*", "-", text.strip())):
        match = _RANGE.fullmatch(part)
        numbers = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not numbers:
            raise UsageError(f"{part!r} is not a number or a range such as 0-3")
        ranges.append(numbers)
    return ranges


def parse_numbers(text: str) -> list[int]:
    ranges = parse_ranges(text)
    if sum(map(len, ranges)) > _MOST_NUMBERS:
        raise UsageError(f"more than {_MOST_NUMBERS:,} numbers")
    return [number for numbers in ranges for number in numbers]


def whole_numbers(values: Iterable[int], what: str) -> list[int]:
    """Sorted and distinct. `what` is the argument's name, for the error."""
    try:
        return sorted({operator.index(value) for value in values})
    except TypeError as error:
        raise UsageError(f"{what} must be whole numbers, such as [0, 3] or range(8)") from error
