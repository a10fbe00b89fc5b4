"""Each screen as text, which also shows that it reads without colour.

After a change that you meant, run with UPDATE_SNAPSHOTS=1 and read the diff.
"""

import os
import re
from pathlib import Path

import pytest
from support.tui_pilot import opened
from support.tui_runs import Job, Training

SNAPSHOTS = Path(__file__).with_name("snapshots")
TOUR = {
    "verdict": [],
    "collectives": ["enter"],
    "source": ["enter"],
    "groups": ["escape", "g"],
    "own_order": ["end", "enter"],
    "ranks": ["2"],
    "stacks": ["4"],
    "flame": ["f", "down", "down"],
    "waiting": ["1", "down", "down", "enter"],
    "timeline": ["enter", "minus"],
    "profile": ["6"],
    "hints": ["left"],
    "memory": ["7"],
    "keys": ["question_mark"],
}
TRAINING_TOUR = {
    "pulse": [],
    "steps": ["8", "down"],
    "step": ["enter"],
    "loss": ["escape", "c", "c"],
    "in_flight": ["3"],
    "tree": ["6", "down", "down", "down", "down", "enter", "down"],
    "spans": ["right"],
    "shapes": ["right", "right"],
    "peak": ["7", "m"],
}
STALL_TOUR = {"standstill": [], "standstill_ranks": ["2"]}
JOBS = {
    "mismatch": (lambda folder: Job(folder, ranks=48, steps=24), TOUR),
    "training": (Training, TRAINING_TOUR),
    "stall": (lambda folder: Training(folder, waited=4 * 10**9), STALL_TOUR),
}


@pytest.mark.parametrize("name", JOBS)
@pytest.mark.parametrize("size", [(80, 24), (160, 50)], ids=str)
async def test_every_screen(tmp_path, size, name):
    seen, (job, tour) = {}, JOBS[name]
    async with opened(job(tmp_path), size) as user:
        for screen, keys in tour.items():
            await user.press(*keys)
            text = re.sub(r"─ [/…].*train\.py:(\d+) .*", r"─ FOLDER/train.py:\1", user.text)
            text = re.sub(r"Checked: .*", "Checked: SUBJECTS", text)
            seen[SNAPSHOTS / f"{screen}_{size[0]}x{size[1]}.txt"] = text
    for path, text in seen.items():
        if os.environ.get("UPDATE_SNAPSHOTS"):
            path.write_text(text, encoding="utf-8")
        assert text == path.read_text(encoding="utf-8"), path.name
