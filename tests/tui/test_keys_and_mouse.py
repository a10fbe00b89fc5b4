import pytest
from support.tui_pilot import opened
from support.tui_runs import BEGAN, STEP, Job

import rankscope
from rankscope.commands.tui import export_here
from rankscope.core.errors import UsageError
from rankscope_tui.reading import Excerpt, Reading


async def test_search_on_every_screen(job):
    async with opened(job) as user:
        await user.answer("slash", "SLOW")
        assert "STRAGGLER" in user.cursor_line
        for keys, needle, found in (
            (["2"], "3", "3  □ exited"),
            (["3"], "#17", " 17 "),
            ([], "all_gather", " 81 "),
            (["4"], "all_reduce", "train.py:8"),
            (["f"], "backward", "▶backward"),
            (["5"], "bernoulli", "▶"),
            (["w"], "0", "▶ 0 "),
            (["6"], "clamp", "aten::clamp_min"),
            (["7"], "backward", "train.py:15"),
        ):
            await user.press(*keys)
            await user.answer("slash", needle)
            assert found in user.cursor_line, needle
            assert needle != "bernoulli" or "─ aten::bernoulli_ ─" in user.text
        assert not user.messages
        await user.answer("slash", "[nothing")
        assert user.messages == ["Nothing here matches “[nothing”."]


async def test_divergence_key_sorting_and_going_back(job):
    async with opened(job) as user:
        await user.press("3", "home")
        assert "≠" not in user.cursor_line
        await user.press("d")
        assert "≠ ○ all_gather" in user.cursor_line
        await user.press("right", "enter")
        assert "Stack of ranks 0-1,3" in user.text
        await user.press("escape", "6", "right", "s", "s", "s")
        assert "Total↓" in user.text and "aten::linear" in user.cursor_line
        await user.press("S")
        assert "aten::bernoulli_" in user.cursor_line
        await user.press("escape")
        assert user.app.view_name == "collectives"


async def test_what_is_typed_before_the_prompt_appears_reaches_it(job):
    async with opened(job) as user:
        await user.press("3")
        await user.burst("slash", "1", "7", "enter")
        assert user.cursor_line.split()[1] == "17"


async def test_the_timeline_survives_a_move_to_a_lane_with_fewer_events(job):
    async with opened(job) as user:
        await user.press("5", "down", "down", *["right"] * 25)
        # The screen may be drawn between the cursor's move and the message about it.
        user.app.focused.action_move(-2)
        assert "steps" in user.cursor_line


async def test_zooming_in_stays_on_an_event(job):
    async with opened(job) as user:
        await user.press("5", "down", *["plus"] * 8)
        assert "▶all_reduce" in user.cursor_line


async def test_from_a_rank_to_its_collective_and_on_to_the_timeline(job):
    async with opened(job) as user:
        await user.press("2", "right_square_bracket", "c")
        assert "▼ ranks 0-1,3" in user.text and user.cursor_line.split()[1] == "81"
        await user.press("T")
        assert "default_pg" in user.cursor_line and "▶all_reduce (unfinished)" in user.cursor_line


async def test_long_source_lines_scroll(job):
    async with opened(job) as user:
        await user.press("o", "right")
        assert "→    6 her(parts, stats)" in user.text


async def test_mouse(job):
    async with opened(job) as user:
        await user.click("LEAK", times=2)
        assert "+2.00 MiB" in user.cursor_line
        await user.click("Ranks")
        await user.click("□□□□")
        assert user.cursor_line.split()[1] == "0"
        await user.click("Memory  Line")
        assert "culprit" in user.cursor_line
        await user.click("? Keys")
        assert "Next blamed, stuck, dead or missing rank" in user.text


async def test_dragging_the_scrollbar(job):
    async with opened(job) as user:
        await user.press("3")
        assert user.lines[15].endswith("▐") and not user.lines[4].endswith("▐")
        await user.pilot.mouse_down(offset=(79, 15))
        await user.pilot.hover(offset=(60, 2))
        await user.pilot.mouse_up(offset=(60, 2))
        await user.pilot.hover(offset=(79, 10))
        assert user.lines[4].split()[0] == "1" and user.lines[4].endswith("▐")


async def test_zoom_and_pan_choose_what_is_exported(job):
    asked = []

    def export(run, findings, excerpt):
        asked.append(excerpt)
        if len(asked) == 3:
            raise UsageError("the disk is full")
        return "[out].pftrace"

    async with opened(job, export=export) as user:
        await user.press("e", "5")
        await user.answer("r", "1-2")
        await user.answer("slash", "step 2")
        await user.press("d", "e")
        assert asked[0] == Excerpt(None, (38, 39, 40, 41))
        start = BEGAN + 2 * STEP - STEP // 8 + STEP * 5 // 16
        assert asked[1] == Excerpt((1, 2), None, (start, start + STEP * 5 // 4))
        assert user.messages[-1].startswith("Wrote [out].pftrace (ranks 1-2, the time in view)")
        await user.press("e")
        assert user.messages[-1] == "Not exported: the disk is full"


def test_export_never_overwrites(job, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rankscope-1.pftrace").write_text("mine")
    part = export_here(job.run, job.findings, Excerpt((1,), (3,)))
    rankscope.export(job.run, "whole.pftrace")
    assert part == "rankscope-2.pftrace"
    assert (tmp_path / "rankscope-1.pftrace").read_text() == "mine"
    assert 0 < (tmp_path / part).stat().st_size < (tmp_path / "whole.pftrace").stat().st_size / 4


async def test_names_stay_plain_text(tmp_path):
    job = Job(tmp_path, steps=4, names="[/b]\x1b[2J\udcff")
    async with opened(job, (200, 40), source="[/i]\x07") as user:
        for key in ("1", "2", "3", "enter", "escape", "g", "escape", "4", "f", "5", "6", "7"):
            await user.press(key)
            assert "[/b]\\x1b[2J\\udcff" in user.text, key
            assert not {"\x1b", "\x07", "\udcff"} & set(user.text)


@pytest.mark.parametrize(
    ("text", "ranks"), [("0-2, 7", (0, 1, 2, 7)), ("6 - 999999999", (6, 7)), ("", ())]
)
def test_rank_lists(tmp_path, text, ranks):
    assert Reading(Job(tmp_path, 8, 1).run, []).ranks_named(text) == ranks


@pytest.mark.parametrize("text", ["x", "-1", "9", "3-1", "٣"])
def test_bad_rank_lists(job, text):
    with pytest.raises(UsageError):
        Reading(job.run, []).ranks_named(text)


async def test_a_table_without_the_sorted_column_can_be_reversed(job):
    async with opened(job) as user:
        await user.press("6", "right", "s", "s")
        assert "Self↓" in user.text
        await user.press("left", "left", "left", "S")
        assert "[Collectives]" in user.text and "Total↑" in user.text


async def test_steps_past_a_million_are_shown_whole(job):
    for rank in job.run:
        rank.collectives["step"] += 12_345_600
    async with opened(job) as user:
        await user.press("2")
        assert " 12345640 " in user.cursor_line
        await user.press("3")
        assert user.cursor_line.split()[1:4] == ["81", "12345640", "≠"]


async def test_counts_past_a_million_are_shown_whole(job):
    job.run.ranks[job.odd].samples["count"] = 100_000
    async with opened(job) as user:
        await user.press("6", "left", "left", "left")
        assert "[Samples]" in user.text and " 4,000,000 " in user.text
