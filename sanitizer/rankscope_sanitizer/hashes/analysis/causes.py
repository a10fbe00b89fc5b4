import enum


class Cause(str, enum.Enum):
    """The first thing that differs between two runs. Equal to its name in the JSON report."""

    DATA = "data"
    RNG = "rng"
    STATE = "state"
    SETTINGS = "settings"
    CODE = "code"
    OPERATOR = "operator"


ADVICE = {
    Cause.DATA: "Compare the samplers, their seeds, the number of workers, and the files.",
    Cause.RNG: "Seed both runs alike. Give code that only one run has its own torch.Generator.",
    Cause.STATE: "Compare what the runs load, and look for writes through numpy or an extension.",
    Cause.SETTINGS: "Compare the optimizer's options and the schedule of the two runs.",
    Cause.CODE: "Compare the code, its configuration and the libraries' versions at that line.",
    Cause.OPERATOR: "Try torch.use_deterministic_algorithms(True), and equal thread counts.\n"
    "If the same rank keeps differing, suspect its hardware.",
}
