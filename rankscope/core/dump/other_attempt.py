"""An attempt that the input holds beside the one that was read."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Callable

    from rankscope.core.dump.attempts import Attempt


@dataclass(frozen=True)
class OtherAttempt:
    """In `run.facts`, for each attempt in the input that was not read."""

    number: int | None
    """What `--attempt` calls it, if the whole input has been sorted."""
    attempt: Attempt

    @property
    def started(self) -> str:
        return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(self.attempt.started // 10**9))


@dataclass(frozen=True)
class JobsInFolder:
    """In `run.facts` of a job that has just ended, of whose folder only its own dumps were read."""

    read: Callable[[], list[Attempt]]
    """Oldest first."""
