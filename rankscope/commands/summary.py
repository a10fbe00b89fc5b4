"""Say where time and memory go.

examples:
  rankscope summary dumps
  rankscope summary trace.json.gz --json
"""

import argparse
import json

from rankscope.input_arguments import add_input_arguments, load_with_progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_input_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")


def execute(arguments: argparse.Namespace) -> int:
    from rankscope.profiler.summary.overview import summary_json

    run = load_with_progress(arguments.paths, arguments.attempt)
    print(json.dumps(summary_json(run), indent=2))
    return 0
