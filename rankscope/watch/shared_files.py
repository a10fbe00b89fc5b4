"""Small files in the output folder, which other hosts may read at any moment."""

import os
from pathlib import Path

from rankscope.core.capture.stalls import unless_stalled


def replace_text(path: Path, text: str, *, make_folder: bool = False) -> None:
    """In one step. Raises OSError, also if the filesystem does not answer."""

    def write() -> None:
        if make_folder:
            path.parent.mkdir(parents=True, exist_ok=True)
        scratch = path.with_name(f".writing-{os.urandom(8).hex()}")
        try:
            scratch.write_text(text)
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)

    unless_stalled(path.parent, write)
