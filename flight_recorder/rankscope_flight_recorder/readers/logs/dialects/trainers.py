"""Lightning, Transformers, Accelerate, Megatron, verl, Hydra, MLPerf, and many closing words."""

from rankscope_flight_recorder.readers.logs.dialects.rules import (
    RANK,
    Dialect,
    N,
    Rule,
    Says,
    Trait,
)

_TRAINING_IS_DONE = (
    r"(?i)^(?!.*\b(?:after|until|when|once|(?:epoch|step|fold|round)\W+\d+)\W+training)"
    r".{0,300}?training (?:is |has )?(?:finished|completed?|done)\b"
    r"(?! (?:for|on) (?:epoch|step|fold|round)|\W*(?:\d+%|false))"
)

DIALECT = Dialect(
    "trainers",
    rules=(
        Rule(
            "Child process with PID",
            rf"\[rank: (?P<local>{RANK})\] Child process with PID (?P<pid>{N}) "
            rf"terminated with code (?P<code>-?{N})",
            Says.EXIT,
            Trait.STARTS_RANKS,
        ),
        Rule("fit` stopped", r"`Trainer\.fit` stopped: `max_(?:epochs|steps)=\d", Says.FINISHED),
        Rule(
            "Detected KeyboardInterrupt",
            r"Detected KeyboardInterrupt, attempting graceful shutdown",
            Says.STOPPED,
            reason="Ctrl-C stopped the job",
        ),
        Rule("train_runtime", r"""["']train_runtime["']: ['"]?\d""", Says.FINISHED),
        Rule("Training Progress: 100%", r"Training Progress: 100%\|", Says.FINISHED),
        Rule('"run_start"', r':::MLLOG \{.*"key": "run_start"', Says.NOTHING),
        Rule('"run_stop"', r':::MLLOG \{.*"key": "run_stop".*"status": "success"', Says.FINISHED),
        Rule("[after training", r"\[after training is done\]", Says.FINISHED),
        Rule("[exiting program", r"\[exiting program (?:at iteration|after) \d", Says.FINISHED),
        Rule("Training time ", r"Training time (?:\d+ days?, )?\d+:\d\d:\d\d$", Says.FINISHED),
        Rule("inished training", r"(?i)\bfinished training\W*$", Says.FINISHED),
        Rule("inished Training", r"(?i)\bfinished training\W*$", Says.FINISHED),
        *(
            Rule(f"raining {word}", _TRAINING_IS_DONE, Says.FINISHED)
            for word in ("comp", "Comp", "fini", "Fini", "done", "Done", "is ", "has ")
        ),
    ),
    prefixes=(rf"\[rank(?:: |=)(?P<rank>{RANK})\] (?!Child process)(?:\|\| )?",),
    fatal_titles=("Error executing job with overrides",),
    wrappers=(r"\bCalledProcessError: Command .*(?:torchrun|torch\.distributed\.|'deepspeed')",),
)
