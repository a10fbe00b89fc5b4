"""The global rank that a file's name states."""

import functools
import re

_RANK = re.compile(
    r"(?<!local)(?<!local[_\-. ])(?<!node)(?<!node[_\-. ])(?<!lora)(?<!lora[_\-. ])"
    r"rank[_\-=. ]?(\d{1,7})(?!\d)",
    re.IGNORECASE | re.ASCII,
)
MOST_RANKS = 1 << 20


def rank_label(name: str) -> re.Match[str] | None:
    """The last `rank_3` in the file's own name or else in its folder's. Group 1 is the number.

    A local rank, a node's rank and the rank of a LoRA adapter are none. Folders further up are
    named for the experiment.
    """
    file_start = _start_of_last_part(name)
    folder_start = _start_of_last_part(name[: max(file_start - 1, 0)])
    labels = [label for label in _RANK.finditer(name, folder_start) if int(label[1]) < MOST_RANKS]
    return labels[-1] if labels else None


@functools.lru_cache(maxsize=64)  # a log asks for each of its lines
def rank_in_name(name: str) -> int | None:
    label = rank_label(name)
    return int(label[1]) if label else None


def _start_of_last_part(name: str) -> int:
    return max(name.rfind("/"), name.rfind("\\")) + 1
