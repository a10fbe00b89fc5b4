"""Every rank that is named costs memory, so one large number in a file must not name a million."""

import itertools
from collections.abc import Collection

_ALWAYS_NAMED = 1 << 15
_MOST_UNSEEN_FOR_EACH_SEEN = 64


def most_ranks_named(ranks_seen: int) -> int:
    return max(_ALWAYS_NAMED, ranks_seen * _MOST_UNSEEN_FOR_EACH_SEEN)


def first_unseen(members: range, seen: Collection[int]) -> list[int]:
    """If not all, then so many that the ranks that were seen never pass for a majority."""
    unseen = (number for number in members if number not in seen)
    return list(itertools.islice(unseen, most_ranks_named(len(seen))))


def named_members(members: range, seen: Collection[int]) -> tuple[int, ...]:
    """All that were seen and the `first_unseen`, in their order."""
    if len(members) <= most_ranks_named(len(seen)):
        return tuple(members)
    present = [number for number in seen if number in members]
    return tuple(sorted([*present, *first_unseen(members, seen)], key=members.index))
