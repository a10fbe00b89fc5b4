"""Write one trace of all ranks, for Perfetto or Chrome.

examples:
  rankscope export dumps -o trace.pftrace
  rankscope export dumps -o trace.json.gz --ranks 0-3,7 --steps 100-110

Without --ranks, a trace of many ranks is cut to a size that a viewer can open.
Open a trace at https://ui.perfetto.dev, and a flame graph at https://www.speedscope.app.
Both read it in your browser.
"""

import argparse
import os
import sys

from rankscope.core.model.finding import Kind
from rankscope.core.text import byte_size, counted, printable
from rankscope.input_arguments import add_input_arguments, load_with_progress, number_list


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_input_arguments(parser)
    parser.add_argument(
        "-o",
        "--output",
        required=True,
        metavar="FILE",
        help=".pftrace for Perfetto; .json or .json.gz for Chrome's format; "
        ".speedscope.json for a flame graph",
    )
    for what, example in (("ranks", "0-3,7"), ("steps", "100-110")):
        help_text = f"only these {what}, such as {example} (default: all)"
        parser.add_argument(f"--{what}", type=number_list, metavar="LIST", help=help_text)


def execute(arguments: argparse.Namespace) -> int:
    from rankscope.verdict import find_all
    from rankscope_profiler.export import export
    from rankscope_profiler.export.destination import check_destination

    check_destination(arguments.output)  # before a long load
    run = load_with_progress(arguments.paths, arguments.attempt)
    findings = find_all(run)
    count, left_out = export(
        run, arguments.output, ranks=arguments.ranks, steps=arguments.steps, findings=findings
    )
    notes = [f"note: {finding.summary}" for finding in findings if finding.kind == Kind.GAP]
    notes += [f"note: {left_out}"] if left_out else []
    size = byte_size(os.path.getsize(arguments.output))
    notes.append(f"Wrote {counted(count, 'event')} to {arguments.output} ({size}).")
    is_flame_graph = arguments.output.lower().endswith(".speedscope.json")
    viewer = "https://www.speedscope.app" if is_flame_graph else "https://ui.perfetto.dev"
    print(*map(printable, notes), f"Open it at {viewer}", sep="\n", file=sys.stderr)
    return 0
