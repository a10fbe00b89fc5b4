"""vLLM. A worker's number is a global rank only where there is one engine."""

from rankscope_flight_recorder.readers.logs.dialects.rules import (
    RANK,
    TIME,
    Dialect,
    N,
    Rule,
    Says,
    Trait,
)

DIALECT = Dialect(
    "vLLM",
    rules=(
        Rule("API server version", r"vLLM API server version \d", Says.LAUNCH),
        Rule("LLM engine (v", r"Initializing an? (?:V\d )?LLM engine \(v\d", Says.NOTHING),
        Rule("generation throughput", r"Avg generation throughput: (?!0\.0 )\d", Says.PROGRESS),
        Rule('" 200 OK', r'HTTP/[\d.]+" 200 OK', Says.PROGRESS),
        Rule(
            "died unexpectedly",
            rf"(?:VllmWorker-|RayWorkerProc rank=\[)(?P<engine_rank>{RANK})\]? died unexpectedly"
            rf"(?: \(exit code: (?P<code>-?{N})\))?",
            Says.EXIT,
            Trait.FOLLOW_UP,
        ),
        Rule(
            " died, exit code",
            rf"Worker VllmWorkerProcess pid (?P<pid>{N}) died, exit code: (?P<code>-?{N})",
            Says.EXIT,
            Trait.FOLLOW_UP,
        ),
        Rule("Started server process", r"INFO: +Started server process \[\d", Says.LAUNCH),
        Rule("shutdown triggered", r"\[shutdown\] API server: shutdown triggered", Says.FINISHED),
        Rule("Application shutdown", r"INFO: +Application shutdown complete", Says.FINISHED),
    ),
    prefixes=(
        rf"\((?:Vllm)?Worker(?:[_ ]TP| rank=)(?P<engine_rank>{RANK})(?:_EP\d+)? "
        rf"pid=(?P<pid>{N})\) ?",
        rf"\((?:APIServer|EngineCore(?:_DP0|_0)?) pid=(?P<pid>{N})\) ?",
        rf"ERROR \d\d-\d\d {TIME} \[?[\w./]+:\d+\] ?",
    ),
    fatal_titles=(
        "EngineCore encountered a fatal error",
        "EngineCore failed to start",
        "EngineCore hit an exception",
        "WorkerProc failed to start",
        "WorkerProc hit an exception",
    ),
    wrappers=(
        r"\b(?:(?:Async|MQ)?EngineDeadError|EngineGenerateError): ",
        r": (?:Executor failed|Engine core initialization failed|Engine process failed to start)",
        r": (?:Worker failed with error|WorkerProc initialization failed|cancelled$)",
    ),
)
