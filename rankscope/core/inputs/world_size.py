"""How large a job a few files can be believed to come from."""

from rankscope.core.model.unseen_ranks import most_ranks_named


def is_believable(world_size: int, ranks_seen: int) -> bool:
    """The ranks of a job that is not believed are only those that were seen."""
    return world_size <= most_ranks_named(ranks_seen)
