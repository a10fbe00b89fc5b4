"""The terminal UI: the cost of a key press on a large run, and the time to the verdict.

python benchmarks/bench_tui.py [keys] [start]
"""

import asyncio
import contextlib
import fcntl
import os
import pty
import statistics
import struct
import subprocess
import sys
import tempfile
import termios
import time
from pathlib import Path

from measuring import interleave, paired_ratio, process_cost, report

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.simulation import Fault, Simulation
from support.tui_pilot import opened
from support.tui_runs import Job

from rankscope.tui.widgets.lines import Lines

SIZE = (160, 50)
ROUNDS = 7
RUNS = {
    "4 ranks": {},
    "1,024 ranks": {"ranks": 1024},
    "10 million events": {"steps": 2500, "operators": 1000},
}
SCREENS = {
    "verdict": ("1", ["down up"]),
    "ranks": ("2", ["up down", "pageup pagedown", "S S"]),
    "collectives": ("3", ["up down", "pageup d", "right left"]),
    "stacks": ("4", ["down up"]),
    "flame": ("f", ["down up", "plus minus"]),
    "timeline": ("5", ["down up", "right left", "plus d a minus"]),
    "heat map": ("w", ["up down", "right left", "pageup pagedown"]),
    "profile": ("6", ["down up", "right left"]),
    "memory": ("7", ["down up", "right left"]),
}
"""The key that opens each, and runs of keys that end where they began."""

BARE_APP = """
from textual.app import App
from textual.widgets import Static
class Bare(App):
    def compose(self):
        yield Static("MISMATCH")
Bare().run()
"""


async def cost_of(user, keys):
    """CPU seconds from each key to its finished screen, with no line kept from before."""
    with user.app._context():
        began = time.process_time()
        for key in keys:
            for lines in user.app.view.query(Lines):
                lines._strips.clear()
            await user.press(key)
        return (time.process_time() - began) / len(keys)


async def key_presses(folder):
    async with contextlib.AsyncExitStack() as stack:
        users = {
            name: await stack.enter_async_context(opened(Job(folder, **size), SIZE))
            for name, size in RUNS.items()
        }
        for screen, (opening, runs_of_keys) in SCREENS.items():
            first = [f"{await cost_of(user, [opening]):.2f}" for user in users.values()]
            report(f"{screen}: prepared once, in the background", " / ".join(first) + " s")
            for keys in runs_of_keys:
                costs = {name: [] for name in users}
                for _ in range(ROUNDS):
                    for name, user in users.items():
                        costs[name].append(await cost_of(user, keys.split()))
                small = costs.pop("4 ranks")
                for name, large in costs.items():
                    ratio = paired_ratio(large, small)
                    what = f"  {keys}: {name} / 4 ranks ({statistics.median(small) * 1e3:.0f} ms)"
                    report(what, ratio, "<= 2x", ratio.value <= 2)


def time_to_verdict(command):
    """On a real pseudo-terminal, from the start of the process."""
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", *SIZE[::-1], 0, 0))
    began, seen = time.perf_counter(), b""
    environment = {**os.environ, "TERM": "xterm-256color"}
    child = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=environment)
    os.close(theirs)
    try:
        while b"MISMATCH" not in seen:
            seen += os.read(ours, 1 << 16)
        return time.perf_counter() - began
    finally:
        child.kill()
        child.wait()
        os.close(ours)


def start(folder, ranks):
    job = Simulation(data=ranks, faults=(Fault("op", 3, 7),))
    dumps, rankscope = job.write(folder / str(ranks)), [sys.executable, "-m", "rankscope"]
    times = interleave(
        5,
        tui=lambda: time_to_verdict([*rankscope, "tui", dumps]),
        analyze=lambda: process_cost([*rankscope, "analyze", dumps]).seconds,
        textual=lambda: time_to_verdict([sys.executable, "-c", BARE_APP]),
    )
    both = [sum(pair) for pair in zip(times["analyze"], times["textual"], strict=True)]
    ratio = paired_ratio(times["tui"], both)
    what = f"verdict of {ranks} ranks / (analyze + Textual's start)"
    report(what, ratio, "<= 1.5x", ratio.value <= 1.5)
    report("  " + ", ".join(f"{k} {statistics.median(v):.2f} s" for k, v in times.items()), "")


if __name__ == "__main__":
    parts = sys.argv[1:] or ["keys", "start"]
    with tempfile.TemporaryDirectory() as scratch:
        for count in (4, 256) if "start" in parts else ():
            start(Path(scratch), count)
        if "keys" in parts:
            asyncio.run(key_presses(Path(scratch)))
