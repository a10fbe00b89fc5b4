"""Open MPI 4 (mpirun) and 5 (prterun), which wrap their banners at any word."""

from rankscope_flight_recorder.readers.logs.dialects.rules import (
    RANK,
    Dialect,
    N,
    Rule,
    Says,
    Trait,
)

_PROCESS = rf"process rank (?P<rank>{RANK}) with PID \d+ on node (?P<host>\S+)"
_BANNER = Trait.AROUND_LAUNCHERS | Trait.LAST_WORD
_FAULT = r"(?P<signal>Segmentation fault|Bus error|Illegal instruction|Floating point exception)"
_HANDLER = rf"\[[\w.-]{{1,99}}: *(?P<pid>{N})[\d :]{{0,30}}\]"

DIALECT = Dialect(
    "Open MPI",
    rules=(
        Rule(
            "noticed that process",
            rf"{_PROCESS} exited on signal (?P<signal>\d\d?)\b",
            Says.EXIT,
            _BANNER,
            lines=3,
        ),
        Rule(
            "has exited due to",
            rf'{_PROCESS} (?:exiting improperly|calling "abort")',
            Says.EXIT,
            _BANNER,
            lines=3,
        ),
        Rule(
            "Process name: [",
            rf"Process name: \[\S+,(?P<rank>{RANK})\] Exit code: (?P<code>{N})",
            Says.EXIT,
            _BANNER,
            lines=2,
        ),
        Rule(
            "MPI_ABORT was invoked",
            rf"on rank (?P<rank>{RANK}) in communicator MPI_COMM_WORLD "
            rf"(?:with errorcode|Proc: \S+ Errorcode:) (?P<code>-?{N})",
            Says.EXIT,
            Trait.AROUND_LAUNCHERS,
            lines=3,
        ),
        Rule(
            "has lost communication",
            r"(?:ORTE|PRTE) has lost communication with a remote daemon"
            r".{0,200}? Remote daemon: \S+ on node (?P<host>\S+)",
            Says.NODE_FAILED,
            lines=5,
        ),
        Rule(
            "user-provided time limit",
            r"time limit for job execution has been reached",
            Says.TIME_LIMIT,
        ),
        Rule(
            " was unable to ",
            r"\b(?:mpirun|mpiexec|prterun|orterun) was unable to (?:find|launch|start) the spec.*",
            Says.EXIT,
            Trait.VAGUE,
        ),
        Rule(
            "not enough slots", r"^There are not enough slots available.*", Says.EXIT, Trait.VAGUE
        ),
        Rule("Primary job ", r"^Primary job +terminated normally", Says.NOTHING),
        Rule("Per user-direction", r"non-zero exit code\. Per user-direction", Says.NOTHING),
        Rule("one or more processes", r"detected that one or more processes exited", Says.NOTHING),
        Rule("The first process", r"The first process to do so was", Says.NOTHING),
        # The signal handlers of Open MPI and of UCX, which NVIDIA's containers load.
        Rule("] Signal: ", rf"{_HANDLER} Signal: {_FAULT}", Says.EXIT, Trait.OF_ITSELF),
        Rule(
            "] Caught signal",
            rf"{_HANDLER} Caught signal \d+ \({_FAULT}",
            Says.EXIT,
            Trait.OF_ITSELF,
        ),
    ),
    # --tag-output, also as Horovod and SageMaker change it.
    prefixes=(
        rf"\[(?:[\w.@-]+,(?:mpirank:)?)?(?P<rank>{RANK})(?:,[\w-]+)?\]<std(?:out|err)>:"
        r"(?: (?=(?:  )*\S))?",  # version 5 adds a space, and Python indents by two
    ),
)
