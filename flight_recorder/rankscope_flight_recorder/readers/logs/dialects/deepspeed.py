"""DeepSpeed's launcher, of which one runs on each node."""

from rankscope_flight_recorder.readers.logs.dialects.rules import (
    RANK,
    Dialect,
    N,
    Rule,
    Says,
    Trait,
)

DIALECT = Dialect(
    "DeepSpeed",
    rules=(
        Rule("] cmd = ", r"cmd = .*deepspeed\.launcher\.launch", Says.LAUNCH),
        Rule("WORLD INFO DICT", r"WORLD INFO DICT: \{'", Says.LAUNCH, Trait.STARTS_RANKS),
        Rule(
            "num_local_procs=",
            r"nnodes=(?P<nodes>\d{1,4}), num_local_procs=(?P<per_node>\d\d?), "
            r"node_rank=(?P<node_rank>\d{1,4})",
            Says.NODE,
            Trait.STARTS_RANKS,
        ),
        Rule(
            "spawned with command",
            rf"process (?P<pid>{N}) spawned with command: (?:.*?--local_rank=(?P<local>{RANK}))?",
            Says.STARTED,
        ),
        Rule("exits successfully", rf"Process (?P<pid>{N}) exits successfully", Says.SUCCEEDED),
        # It says this of every process, also of the one that failed.
        Rule("Killing subprocess", r"Killing subprocess \d", Says.NOTHING),
        # The command on this line is always that of the node's last rank, whichever failed.
        Rule(
            "exits with return code",
            rf"exits with return code = (?P<code>-?{N})",
            Says.EXIT,
            Trait.STARTS_RANKS | Trait.VAGUE | Trait.LAST_WORD,
        ),
        Rule(
            "Main process received",
            r"Main process received SIG\w+, exiting",
            Says.STOPPED,
            reason="A signal from outside told DeepSpeed to stop the job",
        ),
        Rule(
            "ssh exited with",
            rf"pdsh@\S+ (?P<host>\S+): ssh exited with exit code (?P<code>{N})",
            Says.EXIT,
            Trait.VAGUE,
        ),
    ),
)
