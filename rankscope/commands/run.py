"""Record every rank that a command starts, with no change to its code.

examples:
  rankscope run -- torchrun --nproc-per-node 8 train.py
  rankscope run -o /shared/dumps --hang-after 120 --abort-on-hang -- python train.py

Each option has a variable of its name, such as RANKSCOPE_HANG_AFTER=120 or
RANKSCOPE_ABORT_ON_HANG=1. An option overrides its variable.

exit status: COMMAND's own, or its signal; 124 after aborting a hang
"""

import argparse
import dataclasses
import os

from rankscope.core.capture.settings import DETAILS, Settings, split_names
from rankscope.core.errors import UsageError
from rankscope.launch.job import die_of
from rankscope.launch.supervisor import Policy, supervise
from rankscope.sessions import check_names, sanitizer_names
from rankscope.watch.monitoring.options import Monitoring

_ON = ("1", "true", "yes", "on")
_OFF = ("", "0", "false", "no", "off")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-o", "--output", metavar="DIR", help="the folder for the dumps (default: dumps)")
    add(
        "--detail",
        choices=DETAILS,
        help="when to record operators (default: sampled); if given, GPU kernels too",
    )
    add(
        "--sanitize",
        metavar="A,B",
        type=split_names,
        help=f"checks to turn on: {', '.join(sanitizer_names())}",
    )
    add("--disable", metavar="A,B", type=split_names, help="sources to turn off; doctor lists them")
    add(
        "--hang-after",
        metavar="S",
        type=float,
        help="seconds of waiting that make a hang (default: 60)",
    )
    add(
        "--abort-on-hang",
        action="store_true",
        help="end the job once the verdict on a hang is out",
    )
    add(
        "--on-hang",
        metavar="COMMAND",
        help="a shell command to run at a hang, with the verdict's path in RANKSCOPE_VERDICT",
    )
    add(
        "--on-finding",
        metavar="COMMAND",
        help="a shell command to run for each error and warning, with the path of its JSON in "
        "RANKSCOPE_FINDING",
    )
    add("--metrics", metavar="FILE", help="keep this host's figures in a Prometheus text file")
    add(
        "--keep",
        metavar="N",
        help="keep only the newest N attempts in the folder; other jobs' failures always stay",
    )
    add("command", nargs=argparse.REMAINDER, metavar="-- COMMAND...")


def execute(arguments: argparse.Namespace) -> int:
    command = arguments.command[arguments.command[:1] == ["--"] :]
    if not command:
        raise UsageError("give the command to record, as in: rankscope run -- python train.py")
    options = ("output", "detail", "sanitize", "disable", "hang_after")
    given = {name: value for name in options if (value := getattr(arguments, name)) is not None}
    if arguments.detail:
        given["traces_kernels"] = True
    settings = dataclasses.replace(Settings.from_environment(), **given)
    check_names(settings)
    monitoring = Monitoring.from_environment()
    policy = Policy(
        abort_on_hang=arguments.abort_on_hang or _is_on("RANKSCOPE_ABORT_ON_HANG"),
        on_hang=arguments.on_hang or os.environ.get("RANKSCOPE_ON_HANG"),
        keep=_count("--keep", arguments.keep)
        or _count("RANKSCOPE_KEEP", os.environ.get("RANKSCOPE_KEEP") or None),
        monitoring=Monitoring(
            arguments.on_finding or monitoring.on_finding, arguments.metrics or monitoring.metrics
        ),
    )
    status = supervise(command, settings, policy)
    if status < 0:
        die_of(-status)
        return 128 - status
    return status


def _is_on(variable: str) -> bool:
    """It ends jobs, so a word that we do not know is not taken for a yes."""
    word = os.environ.get(variable, "").lower()
    if word not in (*_ON, *_OFF):
        raise UsageError(f"{variable} is 1 or 0, not {os.environ[variable]!r}")
    return word in _ON


def _count(name: str, text: str | None) -> int | None:
    if text is not None and not (text.isdecimal() and int(text)):
        raise UsageError(f"{name} is at least 1, not {text!r}")
    return None if text is None else int(text)
