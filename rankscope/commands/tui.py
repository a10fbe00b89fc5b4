"""Explore a finished or a running job in the terminal.

examples:
  rankscope tui dumps
  rankscope tui node0/dumps node1/dumps

Started beside a job, it waits for the first dump. Press ? for the keys, and q to leave.
"""

import argparse
import itertools
import os
import shlex
import sys
from collections.abc import Sequence

from rankscope.core.errors import UsageError
from rankscope.core.model.finding import Finding
from rankscope.core.model.run import Run
from rankscope.input_arguments import add_input_arguments
from rankscope.tui_source import PathSource
from rankscope_tui.reading import Excerpt


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_input_arguments(parser)


def execute(arguments: argparse.Namespace) -> int:
    paths: list[str] = arguments.paths
    if not _take_terminal():
        shown = shlex.join(paths) if len(paths) <= 4 else "PATH..."
        raise UsageError(f"tui needs a terminal (ssh -t gives one); try: rankscope analyze {shown}")
    from rankscope_tui.app import RankscopeApp  # Textual takes a while to import

    app = RankscopeApp(PathSource(paths, arguments.attempt), export_here)
    if error := app.run():
        raise error
    return app.return_code or 0


def export_here(run: Run, findings: Sequence[Finding], excerpt: Excerpt) -> str:
    """Writes into the current folder, under a name that is not taken."""
    from rankscope_profiler.export import export

    names = (f"rankscope-{number}.pftrace" for number in itertools.count(1))
    path = next(name for name in names if not os.path.lexists(name))
    ranks, steps, window = excerpt
    written = export(run, path, ranks=ranks, steps=steps, window=window, findings=findings)
    return f"{path} (cut to fit a viewer)" if written.left_out else path


def _take_terminal() -> bool:
    """Where stdin carries the input, keys come from the terminal that we draw on."""
    if not (sys.stdout.isatty() and sys.stderr.isatty()) or os.environ.get("TERM") == "dumb":
        return False
    if not os.isatty(0):
        try:
            terminal = os.open(os.ttyname(1), os.O_RDONLY)
            sys.stdin = os.fdopen(os.dup(0))
        except OSError:
            return False
        os.dup2(terminal, 0)
        os.close(terminal)
    return True
