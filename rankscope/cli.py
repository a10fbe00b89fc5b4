"""The command line: finds the command, runs it, and is the one place that renders errors."""

import argparse
import atexit
import gc
import importlib
import os
import signal
import sys
from collections.abc import Sequence

import rankscope
from rankscope import catalog, completion
from rankscope.core.errors import RankscopeError
from rankscope.core.scratch import removing_scratch_on_signals
from rankscope.core.text import printable

BAD_USAGE_OR_INPUT = 2

_READING_COMMANDS = ("analyze", "diff", "export", "pack", "summary")
_OBJECTS_BETWEEN_COLLECTIONS = 50_000

_EXAMPLES = """examples:
  rankscope demo
  rankscope run -- torchrun --nproc-per-node 8 train.py
  rankscope analyze dumps
  rankscope export --help"""


def build_parser(commands: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="rankscope",
        description="Say which rank, line and step made a PyTorch job hang, crash or slow down.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"rankscope {rankscope.__version__}")
    parser.add_argument(
        "--completion",
        action=completion.PrintCompletion,
        choices=completion.SHELLS,
        help="print a script that completes commands and options in this shell",
    )
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)
    for name in commands:
        command = importlib.import_module(f"rankscope.commands.{name}")
        summary, _, details = (command.__doc__ or "").partition("\n\n")
        subparser = subparsers.add_parser(
            name,
            help=summary,
            description=summary,
            epilog=details,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        command.add_arguments(subparser)
        subparser.set_defaults(execute=command.execute)
    return parser


def _commands_needed(words: list[str]) -> Sequence[str]:
    """Importing only the command that was asked for keeps the start quick."""
    if words[:1] == ["--version"]:
        return []
    return [name for name in catalog.COMMANDS if words[:1] == [name]] or catalog.COMMANDS


def _tune_for_reading() -> None:
    """For a process that reads its input once, and starts no job that would inherit this."""
    # Nothing here multiplies matrices, and OpenBLAS would start a spinning thread on every core.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    # Nearly all objects live to the end, so collecting often, or at the exit, frees nothing.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    if argv is None and words and words[0] in _READING_COMMANDS:
        _tune_for_reading()
    try:
        arguments = build_parser(_commands_needed(words)).parse_args(words)
        with removing_scratch_on_signals():
            status: int = arguments.execute(arguments)
        sys.stdout.flush()
    except RankscopeError as error:
        print(f"rankscope: {printable(str(error))}", file=sys.stderr)
        return BAD_USAGE_OR_INPUT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + 13
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return status
