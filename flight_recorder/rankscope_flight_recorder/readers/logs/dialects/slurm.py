"""Slurm's srun and slurmstepd."""

from rankscope_flight_recorder.readers.logs.dialects.rules import (
    Dialect,
    N,
    Rule,
    Says,
    Trait,
)

_TASKS = r"srun: error: (?P<host>\S+): tasks? (?P<tasks>\d[\d,-]{0,400}): "
# The node in this line is the one that reports, and not one that failed.
_CANCELLED = r"\*\*\* (?:STEP|JOB) \S+ ON \S+ CANCELLED AT \S+ "
_STOPPED = "The scheduler stopped the job"

DIALECT = Dialect(
    "Slurm",
    rules=(
        Rule("srun: error: ", rf"{_TASKS}Out Of Memory", Says.OUT_OF_MEMORY),
        Rule(
            "srun: error: ", rf"{_TASKS}Exited with exit code (?P<code>{N})", Says.EXIT, Trait.VAGUE
        ),
        Rule("srun: error: ", rf"{_TASKS}(?P<signal>[A-Z].*)", Says.EXIT, Trait.VAGUE),
        Rule("Node failure on", r"srun: error: Node failure on (?P<host>\S+)", Says.NODE_FAILED),
        Rule(
            "CANCELLED AT", rf"{_CANCELLED}DUE TO NODE FAILURE", Says.NODE_FAILED, Trait.LAST_WORD
        ),
        Rule("CANCELLED AT", rf"{_CANCELLED}DUE TO TIME LIMIT", Says.TIME_LIMIT, Trait.LAST_WORD),
        Rule(
            "CANCELLED AT",
            rf"{_CANCELLED}DUE TO (?:PREEMPTION|JOB REQUEUE)",
            Says.STOPPED,
            Trait.LAST_WORD,
            reason=f"{_STOPPED} to preempt or requeue it",
        ),
        Rule(
            "CANCELLED AT",
            r"\*\*\* JOB \S+ (?:ON \S+ )?CANCELLED AT \d",
            Says.STOPPED,
            Trait.LAST_WORD,
            reason=f"{_STOPPED}, as it does after scancel",
        ),
        # With --kill-on-bad-exit, a step is cancelled because one of its tasks has failed.
        Rule("CANCELLED AT", _CANCELLED, Says.STOPPED, Trait.VAGUE, reason=_STOPPED),
        Rule(" FAILED (non-zero", r"\*\*\* STEP \S+ (?:ON \S+ )?FAILED ", Says.EXIT, Trait.VAGUE),
        Rule(
            "srun: ",
            r"srun: (?:.{0,40}: )?(?:Terminating (?:Step|job)|Job step aborted|Force Terminated)",
            Says.STEP_ENDING,
        ),
        Rule(
            "error: Unable to ",
            r"(?:srun|sbatch): error: Unable to (?:create step|allocate resources)",
            Says.EXIT,
            Trait.VAGUE,
        ),
        Rule("kill event", r"Detected \d+ oom.kill event", Says.OUT_OF_MEMORY),
        Rule(
            " memory limit",
            r"error: (?:Exceeded job|\w+ \S+ exceeded) memory limit(?! at some)",
            Says.OUT_OF_MEMORY,
        ),
        Rule("srun: ", r"^srun: (?:got SIG|forcing job|job \d+ (?:queued|has been))", Says.NOTHING),
    ),
    prefixes=(r" *(?P<task>\d{1,6}):(?: |$)",),  # srun -l
)
