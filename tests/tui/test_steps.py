"""Finding a step, moving among steps, and what belongs to the finding in view."""

import dataclasses
import re

import numpy as np
from support.tui_pilot import opened
from support.tui_runs import BEGAN, STEP, THREAD, Job, Training

from rankscope.core.model import tables
from rankscope.core.model.collectives import CollectiveFlag
from rankscope.core.model.device_marks import MarkKind
from rankscope.core.model.process import Capability


async def test_a_step_is_found_on_every_screen(tmp_path):
    async with opened(Training(tmp_path)) as user:
        await user.answer("slash", "Step 17")
        assert "Step 17 of rank 0 took" in user.text
        for keys, shown in (
            ("8", "─ Step 17 "),
            ("3", "▶   35     17 "),
            ("5", "▶step 17"),
            ("w", "steps 17-18 ─"),
            ("6", "rest on 1 sampled step: 17"),
            ("4 f", "only step 17"),
            ("7", "step 17: "),
        ):
            await user.press(*keys.split())
            assert shown in user.text and not user.messages, keys
        await user.press("6", "0")
        assert "4 sampled steps: 17, 34, 51, 68" in user.text
        await user.press("3")
        await user.answer("slash", "step 700")
        assert user.messages == ["This screen does not have step 700."]
        await user.press("2")
        await user.answer("slash", "step 700")
        assert "It has steps 0 to 69" in user.text
        await user.press("8", "left", "enter")
        assert "Step 68 of rank" in user.text


async def test_moving_and_zooming_in_a_long_run_reaches_a_single_slow_step(tmp_path):
    job = Job(tmp_path, steps=2)
    steps = tables.STEPS.rows(50_000)
    lengths = np.where(np.arange(50_000) == 31_337, 5 * STEP, STEP)
    steps["step"], steps["end"] = np.arange(50_000), BEGAN + np.cumsum(lengths)
    steps["start"] = steps["end"] - lengths
    job.run.ranks[job.odd].provide("steps", steps)
    async with opened(job) as user:
        await user.press("8", "left", "left")
        assert int(re.search(r"─ Step (\d+)", user.text)[1]) < 30_900
        await user.press("right", "right")
        assert "─ Step 31337 · 500 ms" in user.text
        await user.press(*["plus"] * 5, "right")
        assert "─ Step 31338 · 100 ms" in user.text and "┴31320" in user.text
        await user.press("enter", "left", "T")
        assert "▶step 31337" in user.cursor_line


async def test_steps_that_the_ring_has_dropped_are_plotted_as_means(job):
    for rank in job.run:
        rank.provide("steps", rank.steps[30:])
    async with opened(job) as user:
        await user.press("8")
        assert "means before step 30" in user.text and "└┴0─" in user.text
        assert "100 ms ┤" + "█" * 68 in user.text


async def test_a_rank_is_a_culprit_only_of_the_finding_in_view(job):
    _, leak, slow, _ = job.findings
    job.findings = [dataclasses.replace(leak, culprits=(0, 1, 2, 3)), slow]
    async with opened(job) as user:
        await user.press("2")
        assert user.text.count("culprit") == 4
        await user.press("1", "down", "enter")
        assert user.text.count("culprit") == 1 and "2    culprit" in user.cursor_line
        await user.press("2")
        assert user.text.count("culprit") == 1 and "blame for STRAGGLER" in user.text
        await user.press("1")
        assert "STRAGGLER" in user.cursor_line


async def test_ranks_show_host_and_device_apart(tmp_path):
    job = Training(tmp_path, waited=5 * 10**9)
    for rank in job.run:
        rank.capabilities = Capability.DEVICE_PROGRESS
        marks, rows = tables.DEVICE_MARKS.rows(2), rank.collectives
        marks["kind"], marks["queued"], marks["step"] = MarkKind.STEP, rows["issued"][-1], (70, 71)
        marks["reached"][0], rank.process.step = rows["issued"][-1], 74
        rank.provide("device_marks", marks)
        rows["flags"] = CollectiveFlag.ON_DEVICE | CollectiveFlag.MARKED
        rank.threads = [dataclasses.replace(rank.threads[0], stack=job.stack(13))]
    async with opened(job) as user:
        assert "Step 70 " in user.text
        await user.press("2")
        assert re.search(r"at train.py:13 \(74\) +in all_reduce #141 \(70\)", user.cursor_line)
        assert re.search(r" 2 .* at train.py:13 \(74\) +computing \(70\)", user.text)


async def test_the_timeline_opens_after_the_start_up_and_hides_empty_rows(tmp_path):
    job = Training(tmp_path)
    for rank in job.run:
        rank.process.pid, rank.ending = None, type(rank.ending)()
        setup = tables.SPANS.rows(1)
        setup["start"], setup["end"], setup["thread"] = BEGAN, BEGAN + 10 * STEP, THREAD + 1
        rank.provide("spans", np.append(setup, rank.spans))
    async with opened(job) as user:
        await user.press("5")
        assert "▶step 68" in user.cursor_line and "thread 8" not in user.text
        await user.press("0")
        assert "thread 8" in user.text and "▏▏" not in user.text
