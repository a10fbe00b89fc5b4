"""Write one trace of all ranks, for Perfetto or Chrome.

examples:
  rankscope export dumps -o trace.pftrace
  rankscope export dumps -o trace.json.gz --ranks 0-3,7 --steps 100-110

Open the file at https://ui.perfetto.dev, which reads it in your browser.
"""

import argparse
import os
import re
import sys

from rankscope.core.model.finding import Kind
from rankscope.core.text import byte_size, counted, printable
from rankscope.input_arguments import add_input_arguments, load_with_progress

_RANGE = re.compile(r"\s*(\d{1,9})\s*(?:-\s*(\d{1,9})\s*)?", re.ASCII)
_MOST_NUMBERS = 10_000_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_input_arguments(parser)
    parser.add_argument(
        "-o",
        "--output",
        required=True,
        metavar="FILE",
        help=".pftrace for Perfetto; .json or .json.gz for Chrome's format",
    )
    for what, example in (("ranks", "0-3,7"), ("steps", "100-110")):
        help_text = f"only these {what}, such as {example} (default: all)"
        parser.add_argument(f"--{what}", type=_numbers, metavar="LIST", help=help_text)


def execute(arguments: argparse.Namespace) -> int:
    from rankscope.verdict import find_all
    from rankscope_profiler.export import export
    from rankscope_profiler.export.destination import check_destination

    check_destination(arguments.output)  # before a long load
    run = load_with_progress(arguments.paths, arguments.attempt)
    findings = find_all(run)
    count = export(
        run, arguments.output, ranks=arguments.ranks, steps=arguments.steps, findings=findings
    )
    notes = [f"note: {finding.summary}" for finding in findings if finding.kind == Kind.GAP]
    size = byte_size(os.path.getsize(arguments.output))
    notes.append(f"Wrote {counted(count, 'event')} to {arguments.output} ({size}).")
    print(*map(printable, notes), "Open it at https://ui.perfetto.dev", sep="\n", file=sys.stderr)
    return 0


def _numbers(text: str) -> list[int]:
    numbers: list[int] = []
    for part in text.split(","):
        match = _RANGE.fullmatch(part)
        found = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not found:
            raise argparse.ArgumentTypeError(f"{part!r} is not a number or a range such as 0-3")
        if len(numbers) + len(found) > _MOST_NUMBERS:
            raise argparse.ArgumentTypeError(f"more than {_MOST_NUMBERS:,} numbers")
        numbers += found
    return numbers
