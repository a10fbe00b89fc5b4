"""Small files in the output folder, which other hosts may read at any moment."""

from pathlib import Path

from rankscope.core.capture.stalls import unless_stalled
from rankscope.core.scratch import private_file


def replace_text(path: Path, text: str, *, make_folder: bool = False) -> None:
    """In one step. Raises OSError, also if the filesystem does not answer."""

    def write() -> None:
        if make_folder:
            path.parent.mkdir(parents=True, exist_ok=True)
        with private_file(path) as file:
            file.write(text.encode())

    unless_stalled(path.parent, write)
