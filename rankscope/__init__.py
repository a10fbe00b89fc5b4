"""The black box of a PyTorch training job: which rank, which line, which step, and why.

Every process under `rankscope run` imports this module, so it imports nothing until it is used.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rankscope.core.finding import Finding
    from rankscope.core.run import Run

__version__ = "0.1.0"
__all__ = ["analyze", "load"]


def load(*paths: str | os.PathLike[str], attempt: int | None = None) -> Run:
    """Reads files, folders or archives of any known format as one run."""
    from rankscope.core.reading import ReadOptions
    from rankscope.loading import load_run

    return load_run(paths, ReadOptions(None if attempt is None else str(attempt)))


def analyze(run: Run) -> list[Finding]:
    """The findings, sorted by severity, with the root cause first."""
    from rankscope.verdict import find_all

    return find_all(run)
