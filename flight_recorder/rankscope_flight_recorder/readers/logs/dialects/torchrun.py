"""torchrun, torch.multiprocessing.spawn, and the prefixes that torch itself writes."""

from rankscope_flight_recorder.readers.logs.dialects.rules import (
    RANK,
    Dialect,
    N,
    Rule,
    Says,
    Trait,
)

_SUMMARY_ROWS = (
    rf"rank : (?P<rank>{RANK}) \(local_rank: (?P<local>{RANK})\) (?:(?!rank :).){{0,400}}?"
    rf"exitcode : (?P<code>-?{N}) \(pid: (?P<pid>{N})\)"
)
_SUMMARY = Trait.STARTS_RANKS | Trait.LAST_WORD | Trait.ONCE_PER_RANK
_TOLD_TO_STOP = "A signal from outside told torchrun to stop the job"

DIALECT = Dialect(
    "torchrun",
    rules=(
        Rule(
            "OMP_NUM_THREADS", r"Setting OMP_NUM_THREADS(?: env|$)", Says.LAUNCH, Trait.STARTS_RANKS
        ),
        Rule("will restart worker", r"attempts left; will restart worker group", Says.LAUNCH),
        Rule("worker group succ", r"worker group successfully finished", Says.SUCCEEDED),
        Rule(
            "Sending process", rf"process (?P<pid>{N}) closing", Says.STOPPING, Trait.STARTS_RANKS
        ),
        Rule("Unable to shutdown", rf"process (?P<pid>{N}) via", Says.STOPPING, Trait.STARTS_RANKS),
        Rule(
            "failed (exitcode",
            r"(?:^[IWE]\d{4} [\d:.]+ (?P<launcher>\d+) .{0,400})?"
            rf"failed \(exitcode: (?P<code>-?{N})\) local_rank: (?P<local>{RANK}) "
            rf"\(pid: (?P<pid>{N})\)",
            Says.EXIT,
            Trait.STARTS_RANKS,
        ),
        Rule("host      : ", rf"^host : (?P<host>\S+) {_SUMMARY_ROWS}", Says.EXIT, _SUMMARY, 5),
        Rule("host : ", rf"^host : (?P<host>\S+) {_SUMMARY_ROWS}", Says.EXIT, _SUMMARY, 5),
        Rule("(local_rank: ", f"^{_SUMMARY_ROWS}", Says.EXIT, _SUMMARY, 4),
        Rule(
            "death signal",
            r"Received (?:Signals\.SIGHUP|1) death signal",
            Says.STOPPED,
            reason=_TOLD_TO_STOP,
            advice="Its terminal closed, and nohup does not protect torchrun. Use tmux or setsid.",
        ),
        Rule("death signal", r"Received [\w.]+ death signal", Says.STOPPED, reason=_TOLD_TO_STOP),
        Rule(
            " terminated with ",
            rf"process (?P<local>{RANK}) terminated with "
            rf"(?:signal (?P<signal>\w+)|exit code (?P<code>{N}))",
            Says.EXIT,
            Trait.STARTS_RANKS | Trait.IN_TRACEBACK,
        ),
    ),
    prefixes=(
        rf"\[rank(?P<torch_rank>{RANK})\[?\]:(?P<hook> |$)?",
        r"\[[A-Za-z_]+(?P<local>\d{1,3})\]:",  # --tee
    ),
    wrappers=(r"\b(?:ChildFailedError|Process(?:Raised|Exited)Exception): ",),
)
