"""From the verdict to the culprit's line, on the dumps of real jobs."""

import pytest
from support.effort import scaled
from support.samples import shared
from support.tui_jobs import record_fault
from support.tui_pilot import opened

PROOFS = [
    ("mismatch", "collectives", "≠ job.py:{line} in after_step"),
    ("stall", "stacks", "rank 1 · ■ stuck · culprit"),
    ("deadlock", "collectives", "↻ Deadlock: 1 → "),
    ("leak", "memory", "+2.00 MiB"),
]


@pytest.mark.parametrize(
    ("kind", "view", "proof"),
    scaled(PROOFS[:1], PROOFS),
    ids=lambda value: value if value.isalpha() else "",
)
async def test_two_keys_lead_to_the_line(tmp_path, kind, view, proof):
    job = record_fault(tmp_path, kind)
    line = job.line("# here")
    async with opened(job.dumps) as user:
        assert kind.upper() in user.cursor_line
        await user.press("enter")
        assert user.app.view_name == view
        assert proof.format(line=line) in user.text
        await user.press("enter")
        assert "Stack of rank 1," in user.text
        assert f"job.py:{line} in after_step" in user.cursor_line
        marked = next(text for text in user.lines if "→" in text)
        assert job.script.read_text().splitlines()[line - 1].strip()[:40] in marked


async def test_a_flight_recorder_dump_shows_who_never_issued_the_call():
    path = shared("data/flight/nccl_gpu_error_2nd")
    async with opened(path, (160, 50)) as user:
        await user.press("enter")
        assert "▼ ranks 9,14 culprit" in user.text
        assert "ranks 8,10-13,15" in user.text
        assert user.cursor_line.split()[1:6] == ["44791", "∅", "not", "issued", "○"]
        await user.press("2", "enter")
        assert "87749" in user.cursor_line and "○ all_gather" in user.cursor_line
        assert "finished, not in the input" in user.cursor_line


async def test_a_log_of_two_runs_switches_to_the_one_that_failed():
    async with opened(shared("data/logs/appended_runs_deepspeed_then_finished.log")) as user:
        assert "Attempt 2 of 2" in user.text and "! CRASH in attempt 1" in user.cursor_line
        await user.press("A", "up", "enter")
        await user.wait_for("Attempt 1 of 2")
        assert user.cursor_line.startswith("▶ ✗")


async def test_a_memory_snapshot_leads_to_the_lines_that_hold_its_peak():
    async with opened(shared("data/memory/train_step_adamw.pickle")) as user:
        await user.press("enter")
        assert "highest 6.54 GiB" in user.text
        assert "optimizer.py:77 in step" in user.cursor_line


async def test_a_trace_leads_from_its_hint_to_the_timeline():
    async with opened(shared("data/kineto/v100_dlrm_8ranks")) as user:
        await user.press("enter")
        assert "▶step 10" in user.cursor_line
