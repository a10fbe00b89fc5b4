"""The accelerator's jobs on the GPU. The first line of each holds its right verdict."""

import functools

from hardware.recording import ROOT, Check


def judge(answer, outcome):
    assert sorted(outcome.run.ranks) == list(range(int(answer["ranks"])))
    culprits = [int(rank) for rank in answer.get("culprits", "").split(",") if rank]
    outcome.expect(
        answer["kind"],
        culprits,
        marker="# CULPRIT" if outcome.lines("# CULPRIT") else None,
        step=int(answer["step"]) if "step" in answer else None,
        says=answer.get("says", ""),
    )


def check_of(script):
    first_line = script.read_text().partition("\n")[0]
    answer = dict(word.split("=") for word in first_line.strip('"').split())
    return Check(
        script.stem,
        script,
        functools.partial(judge, answer),
        ranks=int(answer["ranks"]),
        options=("--hang-after", "10", "--abort-on-hang"),
        must_succeed=answer["kind"] in ("healthy", "straggler"),
    )


_CHECKS = [check_of(script) for script in sorted(ROOT.glob("tests/accelerator/jobs/*.py"))]
STRAGGLERS = [check for check in _CHECKS if check.name.startswith("straggler")]
"""Ranks that share a GPU take turns on it, so these tell least."""
HANGS_AND_HEALTHY_JOBS = [check for check in _CHECKS if check not in STRAGGLERS]
