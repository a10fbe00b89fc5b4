"""SGLang. It prints a rank only on the first line of a message."""

from rankscope_flight_recorder.readers.logs.dialects.rules import (
    DATE,
    RANK,
    TIME,
    Dialect,
    N,
    Rule,
    Says,
    Trait,
)

DIALECT = Dialect(
    "SGLang",
    rules=(
        Rule("server_args=", r"server_args=ServerArgs\(model_path='", Says.NOTHING),
        Rule("fill batch", r"Prefill batch.{0,20} #new-seq: \d", Says.PROGRESS),
        Rule("Decode batch", r"Decode batch.{0,20} #running-req: \d", Says.PROGRESS),
        Rule(
            "scheduler is dead",
            rf"Rank {RANK} scheduler is dead\.",  # the first that it asks, not the first that died
            Says.EXIT,
            Trait.VAGUE,
        ),
        Rule("Received sigquit", r"Received sigquit from a child process", Says.EXIT, Trait.VAGUE),
        Rule("SIGQUIT received", r"SIGQUIT received\. .*child failed", Says.EXIT, Trait.VAGUE),
        Rule("Watchdog timeout (", r"Watchdog timeout \(self\.watchdog_t", Says.EXIT, Trait.VAGUE),
        Rule(
            "watchdog timeout (",
            r"watchdog timeout \(self\.watchdog_t(?!.*soft=True)",
            Says.EXIT,
            Trait.VAGUE,
        ),
        Rule(
            "Child process unexp",
            rf"Child process unexpectedly failed with (?:an )?exit ?code[= ](?P<code>{N})",
            Says.EXIT,
            Trait.VAGUE,
        ),
    ),
    prefixes=(
        rf"\[{DATE}{TIME} TP(?P<engine_rank>{RANK})(?: EP\d+)?\] ",
        rf"\[{DATE}{TIME}(?: [A-Z_]{{2,9}}\d+)+\] ",  # with DP or PP, each number is only a part
    ),
    fatal_titles=(" hit an exception: ",),
)
