"""Say what got slower or larger, or where the values of two runs first differ.

Given one folder, it compares the last two attempts in it.

examples:
  rankscope diff dumps-main dumps-branch
  rankscope diff before.json.gz after.json.gz --threshold 5
  rankscope diff --values first second

exit status: 0 compared, 1 past the threshold, 2 bad usage or unreadable input,
3 too much noise to tell whether the threshold was passed
with --values: 0 equal, 1 they differ, 2 they cannot be compared
"""

import argparse
import json
import math
import sys

from rankscope.commands.summary import add_top_argument
from rankscope.core.dump.other_attempt import OtherAttempt
from rankscope.core.errors import UsageError
from rankscope.core.model.run import Run
from rankscope.input_arguments import load_with_progress

_FAILED, _UNDECIDED = 1, 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("before", metavar="BEFORE", help="a file, a folder or an archive")
    parser.add_argument(
        "after",
        nargs="?",
        metavar="AFTER",
        help="the run to compare with it (default: the same folder)",
    )
    parser.add_argument(
        "--attempts",
        type=_two_attempts,
        metavar="A,B",
        help="the attempt of each side (default: the newest; in one folder, the last two)",
    )
    question = parser.add_mutually_exclusive_group()
    question.add_argument(
        "--values",
        action="store_true",
        help="find the first step, rank, operator and line at which their numbers differ",
    )
    question.add_argument(
        "--threshold",
        type=_percentage,
        metavar="PERCENT",
        help="exit with 1 if the step time or the peak memory grew by more than this",
    )
    parser.add_argument("--json", action="store_true", help="print every row as JSON")
    add_top_argument(parser)


def execute(arguments: argparse.Namespace) -> int:
    if arguments.values:
        from rankscope.value_diff import report_value_diff

        return report_value_diff(*_load_both(arguments), sys.stdout, as_json=arguments.json)
    from rankscope_profiler.diff.comparison import compare

    before, after = _load_both(arguments)
    threshold = arguments.threshold
    comparison = compare(before, after, strict=threshold is not None)
    if arguments.json:
        print(json.dumps(comparison.as_json(threshold), indent=2))
    else:
        from rankscope_profiler.diff.text import print_comparison  # rich takes a while to import

        print_comparison(comparison, sys.stdout, arguments.top, threshold)
    if threshold is None:
        return 0
    if comparison.regressions(threshold):
        return _FAILED
    return _UNDECIDED if comparison.is_undecided(threshold) else 0


def _load_both(arguments: argparse.Namespace) -> tuple[Run, Run]:
    first, second = arguments.attempts or (None, None)
    after = load_with_progress([arguments.after or arguments.before], second)
    if arguments.after is None and first is None:
        others = [other.number for other in after.facts.of(OtherAttempt) if other.number]
        if not others:
            raise UsageError(f"{arguments.before} holds one attempt; name a second run to compare")
        first = str(max(others))
    return load_with_progress([arguments.before], first), after


def _two_attempts(text: str) -> tuple[str, str]:
    first, _, second = text.partition(",")
    if not first.isdecimal() or not second.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not two numbers such as 1,2")
    return first, second


def _percentage(text: str) -> float:
    try:
        percent = float(text.removesuffix("%"))
    except ValueError:
        percent = math.nan
    if not 0 <= percent < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a percentage such as 5 or 2.5%")
    return percent
