"""Say which rank, which line, which step and why.

examples:
  rankscope analyze dumps
  rankscope analyze node0/dumps node1/dumps --json

exit status: 0 no error found, 1 an error found, 2 bad usage or unreadable input
"""

import argparse
import json
import shlex
import sys

from rankscope.input_arguments import add_input_arguments, load_with_progress
from rankscope.verdict import find_all, has_error, json_report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_input_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")


def execute(arguments: argparse.Namespace) -> int:
    run = load_with_progress(arguments.paths, arguments.attempt)
    findings = find_all(run)
    if arguments.json:
        print(json.dumps(json_report(run, findings), indent=2))
    else:
        from rankscope.report import print_verdict  # rich takes a while to import

        explore = (
            "" if "-" in arguments.paths else f"rankscope tui {shlex.join(arguments.paths[:4])}"
        )
        print_verdict(run, findings, sys.stdout, explore if len(arguments.paths) <= 4 else "")
    return int(has_error(findings))
