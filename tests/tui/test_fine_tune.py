"""One real recording with two attempts, evaluations, a checkpoint and one slow step."""

import json
import re

import pytest
from support.command_line import rankscope_cli
from support.tui_jobs import record_fine_tune
from support.tui_pilot import opened

from rankscope.core.text import duration
from rankscope_profiler.summary.overview import summarize
from rankscope_profiler.summary.text.steps import part_label


@pytest.fixture(scope="module")
def fine_tune(tmp_path_factory):
    return record_fine_tune(tmp_path_factory.mktemp("fine_tune"))


async def test_three_keys_lead_to_the_line_behind_a_slow_step(fine_tune):
    async with opened(fine_tune.dumps) as user:
        assert re.search(r"Ended at step 38 · [\d.]+ steps/", user.text)
        assert re.search(r"tensors peak \d+ KiB · loss \d", user.text)
        await user.press("8")
        assert re.search(r"▶ +33 .* ! outlier", user.cursor_line)
        assert "E evaluation" in user.text and "C checkpoint" in user.text
        await user.press("enter", "enter")
        assert "Stack of rank 1," in user.text
        assert f"job.py:{fine_tune.line('# here')} in fetch_batch" in user.cursor_line


async def test_a_step_shows_the_facts_that_summary_gives(fine_tune):
    reply = rankscope_cli("summary", fine_tune.dumps, "--steps", "33", "--json")
    step = json.loads(reply.stdout)["ranks"][1]["step"]
    async with opened(fine_tune.dumps, (120, 50)) as user:
        await user.answer("slash", "step 33")
        await user.press("d")
        assert f"Step 33 of rank 1 took {duration(step['time_ns'])}" in user.text
        assert f"waited {duration(step['late']['time_ns'])} for rank 1" in user.text
        for row in (*step["lines"], *step["parts"]):
            time = duration(row["time_ns"]) if row["time_ns"] else ""
            assert any(time in line and part_label(row["name"]) in line for line in user.lines)
        assert step["values"]
        for value in step["values"]:
            assert re.search(
                rf"{re.escape(format(value['value'], '.4g'))} .* {value['name']}", user.text
            )


async def test_the_profile_opens_from_a_module_to_a_line_on_the_rank_of_summary(fine_tune):
    rank = summarize(fine_tune.load()).shown_rank().rank
    async with opened(fine_tune.dumps, (100, 40)) as user:
        await user.press("6")
        assert user.lines[1].startswith(f" Rank {rank} ") and "sampled steps: " in user.text
        assert "* (3 equal layers)" in user.text
        await user.answer("slash", "aten::linear")
        await user.press("enter", "down", "enter")
        assert f"job.py:{fine_tune.line('# forward')} in main" in user.cursor_line
        await user.press("escape", "right")
        assert re.search(r"▾ train\n.* 38 +forward\n", user.text)
        await user.press("7")
        assert re.search(r"weights \d.* optimizer state \d.* activations \d", user.text)
        assert "held at the peak" in user.text and "activations " in user.cursor_line


async def test_an_earlier_crash_is_headed_as_one_and_can_be_opened(fine_tune):
    async with opened(fine_tune.dumps) as user:
        assert "Attempt 2 of 2" in user.text and "GAP" not in user.text
        await user.answer("slash", "KeyError")
        assert "! CRASH in attempt 1" in user.cursor_line
        await user.press("enter")
        await user.wait_for("Attempt 1 of 2")
        assert "✗ CRASH" in user.cursor_line and "i ATTEMPT 2" in user.text
        await user.press("A", "down", "enter")
        await user.wait_for("Attempt 2 of 2")
