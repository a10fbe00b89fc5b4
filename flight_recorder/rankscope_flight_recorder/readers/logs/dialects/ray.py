"""Ray, with its jobs and Ray Train."""

from rankscope_flight_recorder.readers.logs.dialects.rules import (
    RANK,
    Dialect,
    N,
    Rule,
    Says,
    Trait,
)

DIALECT = Dialect(
    "Ray",
    rules=(
        Rule("local Ray instance", r"Started a local Ray instance", Says.LAUNCH),
        Rule(
            ") world_rank=",
            rf"pid=(?P<pid>{N})\) world_rank=(?P<rank>{RANK}), local_rank=\d",
            Says.STARTED,
        ),
        # The line always lists the OOM killer and SIGSEGV as possible causes.
        Rule(
            "A worker died or",
            rf"A worker died or was killed(?:.{{0,1500}}?Worker PID: (?P<pid>{N}))?",
            Says.EXIT,
            Trait.VAGUE | Trait.FOLLOW_UP,
        ),
        Rule("running low on memory", r"killed due to the node running low on", Says.OUT_OF_MEMORY),
        Rule(
            "due to memory pressure", r"\d Workers .* killed due to memory pres", Says.OUT_OF_MEMORY
        ),
        Rule(
            "has been marked dead",
            r"address: (?P<host>[\w.:]+) .{0,200}has been marked dead",
            Says.NODE_FAILED,
        ),
        Rule("' succeeded", r"^Job '[^']+' succeeded", Says.SUCCEEDED),
        Rule("' failed", r"^Job '[^']+' failed", Says.EXIT, Trait.VAGUE),
    ),
    prefixes=(rf"\((?P<actor>[^()]{{0,80}}?)pid=(?P<pid>{N})(?:, ip=(?P<ip>[\w.:]+))?\) ?",),
    wrappers=(
        r"\bray\.exceptions\.(?:ActorDiedError|RayActorError|WorkerCrashedError): (?!.*ray::)",
        r"\b(?:TrainingFailedError|WorkerGroupError|TuneError): ",
    ),
)
