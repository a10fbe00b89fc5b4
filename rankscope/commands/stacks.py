"""Show where the ranks of a running job are, also if it was started without rankscope.

examples:
  rankscope stacks          the one job that runs on this host
  rankscope stacks 4121     the job of that launcher or rank

exit status: 0 no rank stands out, 1 one does, 2 no job was found or ptrace was refused
"""

import argparse
import sys

from rankscope.core.model.finding import Kind
from rankscope.core.model.frames import Stack, user_frame
from rankscope.core.model.process import Capability
from rankscope.core.model.run import Run
from rankscope.core.text import name_ranks, printable
from rankscope.report import print_findings
from rankscope.verdict import complete
from rankscope_flight_recorder.readers.live_job import find_ranks, sample_job
from rankscope_flight_recorder.verdict import failures
from rankscope_flight_recorder.verdict.standing.activity import main_stack

_MOST_FRAMES = 14


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "pid", nargs="?", type=int, metavar="PID", help="a launcher or any rank of the job"
    )


def execute(arguments: argparse.Namespace) -> int:
    run, is_moving, names = sample_job(find_ranks(arguments.pid))
    for rank in () if is_moving else run:
        rank.capabilities |= Capability.AFTER_FAILURE  # the user looks because the job hangs
    finding = next(iter(failures.analyze(run)), None)
    if finding and names:
        odd = [names[number] for number in (*finding.culprits, *finding.suspects)]
        print(printable(f"Stands out: {', '.join(odd) or 'no process'}."))
        print("The processes do not show their global ranks.\n")
    elif finding:
        print_findings([complete(run, finding)], sys.stdout)
    else:
        print(
            "The ranks are moving, so the job does not hang.\n"
            if is_moving
            else "No rank is waiting for another.\n"
        )
    for line in _grouped(run, names):
        print(printable(line))
    for gap in run.gaps:
        print(printable(f"rankscope: {gap.text}"), file=sys.stderr)
    return int(
        bool(finding and (finding.culprits or finding.suspects) and finding.kind == Kind.STALL)
    )


def _grouped(run: Run, names: dict[int, str] | None) -> list[str]:
    """The rarest stack first."""
    ranks_at: dict[Stack, list[int]] = {}
    for rank in run:
        ranks_at.setdefault(main_stack(rank), []).append(rank.number)
    groups = sorted(ranks_at.items(), key=lambda group: len(group[1]))
    lines = []
    for stack, numbers in groups:
        pids = ", ".join(str(run.ranks[number].process.pid) for number in numbers[:8])
        is_odd = len(numbers) < len(groups[-1][1])
        title = f"{name_ranks(numbers)} (process {pids})"
        if names:
            title = ", ".join(names[number] for number in numbers)
        lines.append(f"{title}  <- the odd one" if is_odd else title)
        of_the_user = user_frame(stack)
        shown = [frame for at, frame in enumerate(stack) if at < 4 or not frame.is_framework][
            :_MOST_FRAMES
        ]
        lines += [f"  {'>' if frame == of_the_user else ' '} {frame}" for frame in shown] + [""]
    return lines
