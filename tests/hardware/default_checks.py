"""What plain `rankscope run` does on a GPU. The jobs are in jobs/defaults.py."""

import functools

import numpy as np
from hardware.overhead import Overhead
from hardware.recording import JOBS, Check

from rankscope.core.model.collectives import CollectiveFlag, Op, State
from rankscope.core.model.frames import user_frame
from rankscope.core.timing.device_steps import device_steps

check = functools.partial(Check, script=JOBS / "defaults.py")
IMPATIENT = ("--hang-after", "5", "--abort-on-hang")


def healthy(outcome):
    errors = [finding.summary for finding in outcome.findings if finding.severity == "error"]
    assert not errors, errors
    assert not any(len(rank.device_events) for rank in outcome.run), "kernels were traced unasked"


def assert_finished_with_lines(outcome, op):
    run = outcome.run
    for rank in run:
        rows = rank.collectives[(rank.collectives["op"] == op) & (rank.collectives["step"] > 1)]
        assert len(rows) and (rows["state"] == State.DONE).all(), rows["state"].tolist()
        assert ((rows["issued"] <= rows["start"]) & (rows["start"] <= rows["end"])).all()
        frames = {user_frame(run.stacks[stack]) for stack in rows["stack"]}
        assert {frame and frame.line for frame in frames} == outcome.lines("# <- backward"), frames


def ddp(outcome):
    healthy(outcome)
    assert_finished_with_lines(outcome, Op.ALL_REDUCE)
    steps = device_steps(outcome.run.ranks[0])[2:]
    forward_ms = np.median(steps["forward"]) / 1e6
    assert forward_ms > 10 and (steps["backward"] > 0).all(), steps.tolist()
    return f"a kernel of about 20 ms gave a forward pass of {forward_ms:.1f} ms"


def fsdp2(outcome):
    healthy(outcome)
    assert_finished_with_lines(outcome, Op.REDUCE_SCATTER)


def messages(outcome):
    healthy(outcome)
    for rank in outcome.run:
        rows = rank.collectives
        assert not rows["tag"].any(), "messages would be paired by their tags"
        single = rows[rows["flags"] & CollectiveFlag.COALESCED == 0]
        assert len(single) >= 20 and (single["state"] == State.DONE).all(), rows["state"].tolist()


def replays(outcome):
    healthy(outcome)
    assert outcome.facts["replays"] > 100


def captured_collectives(outcome):
    outcome.expect("stall", [1], marker="# <- captured_collectives")
    rows = outcome.run.ranks[0].collectives
    states = rows["state"][rows["flags"] & CollectiveFlag.REPLAYED != 0].tolist()
    assert states == [State.DONE] * 20 + [State.STARTED], states


def compiled(outcome):
    healthy(outcome)
    assert outcome.facts["loss_fell"]
    assert outcome.run.ranks[0].process.step == 12


def counters(outcome):
    expected = {"behind": [State.DONE, State.UNFINISHED], "after": [State.DONE] * 2}
    assert outcome.facts == expected, (outcome.facts, outcome.run.gaps)


def leaking(outcome):
    assert not outcome.facts["history_for_varying_batches"]
    findings = {finding.kind: finding for finding in outcome.findings}
    (line,) = outcome.lines("# <- leaking")
    assert "leak" in findings and "crash" in findings, list(findings)
    assert findings["leak"].locations[0].line == line
    assert any(f"defaults.py:{line} " in text for text in findings["crash"].evidence)


class Doctor:
    name, needs_gpu = "doctor", True

    def run(self, stage):
        report = stage.rankscope("doctor").stdout
        (stage.folder / "output.log").write_text(report)
        working = {line.split()[1] for line in report.splitlines() if line.startswith("ok ")}
        wanted = {"cuda_memory", "cupti", "device", "graphs", "nan", "race"}
        assert wanted <= working, f"off: {sorted(wanted - working)}"


CHECKS = [
    check("ddp", judge=ddp, ranks=2, uses_torchrun=True),
    check("replays", judge=replays, options=IMPATIENT),
    check("captured_collectives", judge=captured_collectives, ranks=2, options=IMPATIENT,
          must_succeed=False),
    check("fsdp2", judge=fsdp2, ranks=2),
    check("messages", judge=messages, ranks=2),
    Overhead(),
    check("compiled", judge=compiled),
    check("counters", judge=counters, options=("--disable", "device"), needs_gpu=True,
          variables={"TORCH_FR_BUFFER_SIZE": "2000"}),
    check("leaking", judge=leaking, must_succeed=False),
    Doctor(),
]  # fmt: skip
