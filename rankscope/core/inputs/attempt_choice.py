"""The one meaning of `--attempt`, for every format that can hold several runs of a job."""

from collections.abc import Sequence
from typing import TypeVar

from rankscope.core.errors import UsageError

T = TypeVar("T")


def choose_attempt(
    attempts: Sequence[T], asked_for: str | None, default: T | None = None
) -> tuple[T, dict[int, T]]:
    """The one to read, and the others by their numbers. `attempts` has the oldest first.

    Unless one is asked for or `default` names it, that is the newest.
    """
    others = dict(enumerate(attempts, 1))
    if asked_for is None:
        defaults = (number for number, attempt in others.items() if attempt is default)
        return others.pop(next(defaults, len(attempts))), others
    numbers = {str(number): number for number in others}
    if asked_for not in numbers:
        there = "only attempt 1" if len(attempts) == 1 else f"attempts 1 to {len(attempts)}"
        raise UsageError(f"there is no attempt {asked_for}: the input holds {there}")
    return others.pop(numbers[asked_for]), others
