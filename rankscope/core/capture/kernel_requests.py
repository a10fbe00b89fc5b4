"""How `rankscope kernels` reaches a running job: a small file beside the dumps."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from rankscope.core.model.notes import Note

REQUEST_FILE = ".kernel-request"
MOST_STEPS = 1000
_MOST_BYTES = 1 << 20


class KernelRequest(NamedTuple):
    id: str
    steps: int
    ranks: list[int]
    """Empty for all."""

    def as_text(self) -> str:
        return json.dumps(self._asdict())


@dataclass(frozen=True, kw_only=True)
class KernelRequestAnswer(Note):
    """A rank has traced what was asked for, or says why not."""

    KIND = "kernel_request"

    request: str
    first_step: int
    problem: str = ""


def read_request(folder: Path) -> KernelRequest | None:
    """None if there is none, or if the file holds anything else."""
    try:
        with (folder / REQUEST_FILE).open() as file:
            fields = json.loads(file.read(_MOST_BYTES))
        request = KernelRequest(
            str(fields["id"])[:64], int(fields["steps"]), [int(rank) for rank in fields["ranks"]]
        )
    except (OSError, ValueError, TypeError, KeyError, OverflowError, RecursionError):
        return None
    return request if 1 <= request.steps <= MOST_STEPS else None
