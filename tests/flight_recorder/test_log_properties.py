"""Whatever happens to a log on its way to us, the verdict never gains a culprit."""

import subprocess
import sys
import textwrap

from hypothesis import given, settings
from hypothesis import strategies as st
from support import job_logs
from support.effort import scaled
from support.job_logs import (
    LOST_PEER,
    TORCHRUN_STARTS,
    banner,
    deepspeed_fails,
    deepspeed_starts,
    deepspeed_succeeds,
    nccl_error,
    prefixed,
    steps,
    timeout,
    torchrun_fails,
    traceback,
    verdict,
)

import rankscope
from rankscope import catalog

RUNNING = TORCHRUN_STARTS + steps(6)
KNOWN = [
    (RUNNING + job_logs.CRASH, {1}),
    (RUNNING + job_logs.STALL, {2}),
    (
        RUNNING + "".join(timeout(rank, 7) for rank in range(3)) + torchrun_fails({1: -6, 0: -15}),
        set(),
    ),
    (RUNNING + job_logs.SEGFAULT + traceback(LOST_PEER, 0) + torchrun_fails({3: -11, 0: 1}), {3}),
    (
        RUNNING + traceback(LOST_PEER, 2) + traceback(LOST_PEER, 0) + torchrun_fails({0: 1, 2: 1}),
        set(),
    ),
    (RUNNING + "Training completed\n" + nccl_error(1) + nccl_error(2), set()),
    (RUNNING + job_logs.cancelled("DUE TO TIME LIMIT") + traceback(LOST_PEER, 1), set()),
    (deepspeed_starts([70, 71]) + traceback("OSError: full", 0) + deepspeed_fails(1), {0}),
    (deepspeed_starts([70, 71]) + steps(6) + deepspeed_succeeds([70, 71]), set()),
    (
        "nohup: ignoring input\n"
        + steps(6)
        + banner("mpirun noticed that process rank 12 with PID 81 on node n2 exited on signal 9."),
        {12},
    ),
]
CHATTER = ["", "wandb: syncing", "  indented", "rank 3 saved its shard", "12: a number first"]
PREFIXES = ["0: ", "n1: ", "[pod/a/main] ", "2025-05-06T07:00:00.1Z ", "> ", "job/0 "]


@st.composite
def damaged(draw, text):
    """Without its first line, a log could as well be more of the run before it."""
    launch, *lines = text.splitlines()
    if draw(st.booleans()):  # a terminal wraps it
        width = draw(st.integers(60, 160))
        if draw(st.booleans()):
            lines = [
                line[at : at + width] for line in lines for at in range(0, len(line) or 1, width)
            ]
        else:
            lines = [part for line in lines for part in textwrap.wrap(line, width) or [""]]
    for _ in range(draw(st.integers(0, 6))):  # other processes write in between
        lines.insert(draw(st.integers(0, len(lines))), draw(st.sampled_from(CHATTER)))
    if draw(st.booleans()):  # the ranks' lines overtake each other
        places = [at for at, line in enumerate(lines) if line.startswith("[rank")]
        queues = {}
        for at in places:
            queues.setdefault(lines[at][:7], []).append(lines[at])
        for at, turn in zip(
            places, draw(st.permutations([lines[at][:7] for at in places])), strict=True
        ):
            lines[at] = queues[turn].pop(0)
    text = "".join(f"{line}\n" for line in (launch, *lines))
    return prefixed(draw(st.sampled_from(PREFIXES)), text) if draw(st.booleans()) else text


@st.composite
def damaged_logs(draw):
    text, culprits = draw(st.sampled_from(KNOWN))
    earlier, _ = draw(st.sampled_from([("", None), *KNOWN]))
    text = draw(damaged(text))
    if draw(st.booleans()):
        text = text[: draw(st.integers(min(400, len(text)), len(text)))]
    return earlier + text, culprits


def blamed_in(folder, text):
    return {rank for _, culprits in verdict(folder / "job.log", text)[1] for rank in culprits}


def test_the_known_logs_have_those_culprits(tmp_path):
    assert [blamed_in(tmp_path, text) for text, _ in KNOWN] == [culprits for _, culprits in KNOWN]


def test_no_other_analyzer_finds_anything_in_logs(tmp_path):
    others = set(catalog.analyzers()) - set(catalog.log_analyzers())
    assert others
    for text, _ in KNOWN:
        (tmp_path / "job.log").write_text(text)
        run = rankscope.load(tmp_path / "job.log")
        assert [finding for analyze in others for finding in analyze(run)] == []


def test_a_log_is_read_without_importing_what_dumps_need(tmp_path):
    (log := tmp_path / "job.log").write_text(RUNNING + job_logs.CRASH)
    command = [sys.executable, "-X", "importtime", "-m", "rankscope", "analyze", log]
    done = subprocess.run(command, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 1 and "rankscope.verdict" in imported
    needless = {"rankscope.core.dump.reader", "rankscope_profiler.summary.hints", "msgspec"}
    assert not imported & needless


@settings(max_examples=scaled(60, 5000))
@given(damaged_logs())
def test_damage_gains_no_culprit(tmp_path_factory, log):
    text, culprits = log
    assert blamed_in(tmp_path_factory.getbasetemp(), text) <= culprits
