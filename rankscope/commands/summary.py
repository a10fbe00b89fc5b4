"""Say where time and memory go.

examples:
  rankscope summary dumps
  rankscope summary dumps --rank 3 --top 20
  rankscope summary dumps --steps 100-200
  rankscope summary dumps --steps 73
  rankscope summary trace.json.gz --json
"""

import argparse
import json
import sys

from rankscope.core.errors import UsageError
from rankscope.core.text import name_ranks
from rankscope.input_arguments import add_input_arguments, load_with_progress, number_list


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_input_arguments(parser)
    parser.add_argument(
        "--json", action="store_true", help="print all figures of all ranks as JSON"
    )
    parser.add_argument("--rank", type=int, metavar="N", help="the rank whose details to show")
    parser.add_argument(
        "--steps",
        type=number_list,
        metavar="LIST",
        help="only these steps, such as 100-200; a single step is shown beside a typical one",
    )
    add_top_argument(parser)


def add_top_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--top", type=_row_count, default=6, metavar="N", help="rows in each table (default: 6)"
    )


def execute(arguments: argparse.Namespace) -> int:
    from rankscope.profiles import summarize_run
    from rankscope_profiler.summary.overview import as_json

    run = load_with_progress(arguments.paths, arguments.attempt)
    if arguments.rank is not None and arguments.rank not in run.ranks:
        there = name_ranks(run.ranks) if run.ranks else "no rank"
        raise UsageError(f"there is no rank {arguments.rank}: the input holds {there}")
    summary = summarize_run(run, arguments.rank, arguments.steps)
    if arguments.json:
        print(json.dumps(as_json(summary), indent=2))
    else:
        # rich takes a while to import.
        from rankscope_profiler.summary.text.summary import print_summary

        print_summary(summary, sys.stdout, arguments.rank, arguments.top)
    return 0


def _row_count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 1 up")
    return int(text)
