"""Make one small archive to send to a colleague. Every command opens it.

examples:
  rankscope pack dumps -o job.tar.gz
  rankscope pack node0/dumps node1/dumps train.log -o job.tar.gz

It lists what it takes. From a folder it takes only dumps, verdicts and other certain evidence.
These hold file names, function names, shapes and exception messages, and no tensor data.
"""

import argparse
import os
import sys
from pathlib import Path

from rankscope.core.errors import UsageError
from rankscope.core.scratch import private_file
from rankscope.core.text import byte_size, counted, printable
from rankscope.packing import Packing


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="PATH", help="a file, a folder or an archive")
    parser.add_argument(
        "-o", "--output", metavar="FILE", required=True, help="the .tar.gz to write"
    )


def execute(arguments: argparse.Namespace) -> int:
    target = Path(arguments.output)
    if os.path.lexists(target):
        raise UsageError(f"{target} exists already; choose another name")
    packing = Packing(arguments.paths)
    try:
        with private_file(target, replace=False) as archive:
            packing.write(archive)
    except OSError as error:
        cause = error.strerror or error
        raise UsageError(f"{target}: cannot write the archive: {cause}") from error
    for reason in packing.left_out:
        print(f"rankscope: left out {printable(reason)}", file=sys.stderr)
    count, size = counted(len(packing.members), "file"), byte_size(target.stat().st_size)
    print(f"{printable(str(target))}: {count}, {size}")
    for name in packing.members:
        print(f"  {printable(name)}")
    return 0
