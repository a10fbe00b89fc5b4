"""Other schedulers, containers and log viewers."""

from rankscope_flight_recorder.readers.logs.dialects.rules import (
    DATE,
    TIME,
    Dialect,
    N,
    Rule,
    Says,
    Trait,
)

DIALECT = Dialect(
    "platforms",
    rules=(
        Rule("OOMKilled", r"""OOMKilled(?!["']?: ?[Ff]alse)""", Says.OUT_OF_MEMORY),
        Rule("PBS: job killed", r"PBS: job killed: walltime \d", Says.TIME_LIMIT, Trait.LAST_WORD),
        Rule("PBS: job killed", r"PBS: job killed: [pv]?mem \d", Says.OUT_OF_MEMORY),
        Rule("TERM_RUNLIMIT", r"^TERM_RUNLIMIT: job killed", Says.TIME_LIMIT),
        Rule("TERM_MEMLIMIT", r"^TERM_MEMLIMIT: job killed", Says.OUT_OF_MEMORY),
        Rule("Successfully completed.", r"^Successfully completed\.$", Says.FINISHED),
        Rule(
            "Exited with exit code",
            rf"^Exited with exit code (?P<code>{N})\.$",
            Says.EXIT,
            Trait.VAGUE,
        ),
    ),
    prefixes=(
        r"\[(?P<node>pod/[^\] ]+)\] ?",  # kubectl
        r"(?P<node>[A-Za-z][\w.-]*/\d+)(?: |$)",  # TorchX, NeMo
        r"(?P<node>(?=[a-z.-]*\d)[a-z0-9.-]+)(?:: | +\| )",  # pdsh, docker compose
        rf"\[(?:{DATE})?{TIME}\](?: [0-9a-f]{{8}}(?= (?:\[rank=|\|\|)))? ?(?:\|\| )?",
        rf"(?:{DATE}|[A-Z][a-z]{{2}} [ \d]\d )?{TIME}(?: std(?:out|err) [FP])?(?: |$)",
        r"\[\d+\] |> ",
    ),
)
