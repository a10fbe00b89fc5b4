"""MPICH's Hydra, and its relatives Intel MPI and Cray's PALS."""

from rankscope_flight_recorder.readers.logs.dialects.rules import (
    RANK,
    Dialect,
    N,
    Rule,
    Says,
    Trait,
)

_INTEL = rf"= RANK (?P<rank>{RANK}) PID \d+ RUNNING AT (?P<host>\S+) = "

DIALECT = Dialect(
    "MPICH",
    rules=(
        Rule("BAD TERMINATION", r"^= +BAD TERMINATION OF ONE OF YOUR", Says.NOTHING),
        # Intel MPI kills the other ranks, and then has this banner for each of them too.
        Rule(
            " RUNNING AT ",
            r"= RANK \d+ PID \d+ RUNNING AT \S+ = KILLED BY SIGNAL: (?P<signal>9)\b",
            Says.EXIT,
            Trait.VAGUE,
            lines=2,
        ),
        Rule(
            " RUNNING AT ",
            rf"{_INTEL}(?:KILLED BY SIGNAL: (?P<signal>\d\d?)|EXIT STATUS: (?P<code>{N}))",
            Says.EXIT,
            Trait.AROUND_LAUNCHERS,
            lines=2,
        ),
        # Hydra prints a signal and a status alike, and the id of the node's first process.
        Rule(
            " RUNNING AT ",
            rf"= PID \d+ RUNNING AT (?P<host>\S+) = EXIT CODE: (?P<code>{N})",
            Says.EXIT,
            Trait.VAGUE,
            lines=2,
        ),
        Rule(
            "WITH THE EXIT STRING",
            r"TERMINATED WITH THE EXIT STRING: .{0,60} \(signal (?P<signal>[46789]|11|15)\)",
            Says.EXIT,
            Trait.VAGUE | Trait.LAST_WORD,
        ),
        Rule(
            "called MPI_Abort",
            rf"MPI_Abort\(MPI_COMM_WORLD, (?P<code>-?{N})\) - process (?P<rank>{RANK})",
            Says.EXIT,
            Trait.AROUND_LAUNCHERS,
        ),
        Rule(
            " exited with code ",
            rf"(?:^|: )rank (?P<rank>{RANK}) exited with code (?P<code>{N})$",
            Says.EXIT,
            Trait.AROUND_LAUNCHERS,
        ),
        Rule(
            " died from signal ",
            rf"(?:^|: )rank (?P<rank>{RANK}) died from signal (?P<signal>\d\d?)\b",
            Says.EXIT,
            Trait.AROUND_LAUNCHERS,
        ),
    ),
)
