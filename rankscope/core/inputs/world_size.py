"""How large a job a few files can be believed to come from."""

_ALWAYS_BELIEVED = 1 << 15
_MOST_UNSEEN_FOR_EACH_SEEN = 64


def is_believable(world_size: int, ranks_seen: int) -> bool:
    """Every rank of a job costs memory, so one large number in a file must not make a million.

    The ranks of a job that is not believed are only those that were seen.
    """
    return world_size <= max(_ALWAYS_BELIEVED, ranks_seen * _MOST_UNSEEN_FOR_EACH_SEEN)
