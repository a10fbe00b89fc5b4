"""What a shell or the kernel says of a process."""

from rankscope_flight_recorder.readers.logs.dialects.rules import (
    Dialect,
    N,
    Rule,
    Says,
    Trait,
)

_JOB = rf"^(?:\S+: line \d+: +(?P<pid>{N}) )?"
_REST = r"(?: +\(core dumped\)|$|  )"
_SIGNALS = (
    "Killed",
    "Segmentation fault",
    "Aborted",
    "Bus error",
    "Illegal instruction",
    "Floating point exception",
    "Terminated",
)

DIALECT = Dialect(
    "shell",
    rules=(
        Rule("nohup: ", r"^nohup: ignoring input", Says.LAUNCH),
        *(
            Rule(
                name, rf"{_JOB}(?P<signal>{name}){_REST}", Says.EXIT, Trait.VAGUE | Trait.OF_ITSELF
            )
            for name in _SIGNALS
        ),
        Rule(
            "ut of memory: Kill",
            rf"[Oo]ut of memory: Kill(?:ed)? process (?P<pid>{N})",
            Says.OUT_OF_MEMORY,
        ),
    ),
)
