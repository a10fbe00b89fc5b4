"""Say what got slower or larger.

examples:
  rankscope diff dumps-main dumps-branch
  rankscope diff before.json.gz after.json.gz --threshold 5

exit status: 0 compared, 1 past the threshold, 2 bad usage or unreadable input
"""

import argparse
import json
import math
import sys

from rankscope.commands.summary import add_top_argument
from rankscope.input_arguments import load_with_progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("before", metavar="BEFORE", help="a file, a folder or an archive")
    parser.add_argument("after", metavar="AFTER", help="the run to compare with it")
    parser.add_argument(
        "--threshold",
        type=_percentage,
        metavar="PERCENT",
        help="exit with 1 if the step time or the peak memory grew by more than this",
    )
    parser.add_argument("--json", action="store_true", help="print every row as JSON")
    add_top_argument(parser)


def execute(arguments: argparse.Namespace) -> int:
    from rankscope_profiler.diff.comparison import compare
    from rankscope_profiler.summary.overview import as_json

    before, after = (load_with_progress([path]) for path in (arguments.before, arguments.after))
    threshold = arguments.threshold
    comparison = compare(before, after, strict=threshold is not None)
    regressions = [] if threshold is None else comparison.regressions(threshold)
    if arguments.json:
        print(json.dumps(as_json(comparison) | {"regressions": regressions}, indent=2))
    else:
        from rankscope_profiler.diff.text import print_comparison  # rich takes a while to import

        print_comparison(comparison, sys.stdout, arguments.top, threshold)
    return int(bool(regressions))


def _percentage(text: str) -> float:
    try:
        percent = float(text.removesuffix("%"))
    except ValueError:
        percent = math.nan
    if not 0 <= percent < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a percentage such as 5 or 2.5%")
    return percent
