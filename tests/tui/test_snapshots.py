"""Each screen as text, which also shows that it reads without colour.

After a change that you meant, run with UPDATE_SNAPSHOTS=1 and read the diff.
"""

import os
import re
from pathlib import Path

import pytest
from support.tui_pilot import opened
from support.tui_runs import Job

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


@pytest.mark.parametrize("size", [(80, 24), (160, 50)], ids=str)
async def test_every_screen(tmp_path, size):
    seen = {}
    async with opened(Job(tmp_path, ranks=48, steps=24), size) as user:
        for name, keys in TOUR.items():
            await user.press(*keys)
            text = re.sub(r"─ [/…].*train\.py:(\d+) .*", r"─ FOLDER/train.py:\1", user.text)
            seen[SNAPSHOTS / f"{name}_{size[0]}x{size[1]}.txt"] = text
    for path, text in seen.items():
        if os.environ.get("UPDATE_SNAPSHOTS"):
            path.write_text(text, encoding="utf-8")
        assert text == path.read_text(encoding="utf-8"), path.name
