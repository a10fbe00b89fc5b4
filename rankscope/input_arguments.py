"""The arguments that every command which opens a run has in common."""

import argparse
import sys
import time
from collections.abc import Sequence

from rankscope.core.errors import UsageError
from rankscope.core.inputs.reading import ReadOptions
from rankscope.core.model.run import Run
from rankscope.core.ranges import parse_numbers
from rankscope.core.text import printable
from rankscope.loading import load_run

_QUIET_SECONDS = 1.0
_REDRAW_SECONDS = 0.1


def add_input_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="+", metavar="PATH", help="a file, a folder or an archive; - for stdin"
    )
    parser.add_argument(
        "--attempt", metavar="N", help="which attempt to read, from 1 (default: the newest)"
    )


def number_list(text: str) -> list[int]:
    """The `type` of an option that takes ranks or steps, such as `0-3,7`."""
    try:
        return parse_numbers(text)
    except UsageError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def load_with_progress(paths: Sequence[str], attempt: str | None = None) -> Run:
    """Shows progress on a terminal, once the load has taken a second."""
    next_draw = time.monotonic() + _QUIET_SECONDS
    drawn = False

    def draw(what: str, done: int, total: int) -> None:
        nonlocal next_draw, drawn
        if time.monotonic() >= next_draw and sys.stderr.isatty():
            next_draw, drawn = time.monotonic() + _REDRAW_SECONDS, True
            sys.stderr.write(f"\r\x1b[K{printable(what)[-70:]} {done / max(total, 1):.0%}")

    try:
        return load_run(paths, ReadOptions(attempt, draw))
    finally:
        if drawn:
            sys.stderr.write("\r\x1b[K")
