"""The terminal UI on a pseudo-terminal: a key press on a large run, and the time to the verdict.

python benchmarks/bench_tui.py [keys] [events] [start]
"""

import contextlib
import fcntl
import os
import pty
import select
import statistics
import struct
import subprocess
import sys
import tempfile
import termios
import time
from pathlib import Path

from measuring import interleave, paired_ratio, process_cost, report, report_ratio

sys.path.append(str(Path(__file__).parents[1] / "tests"))

COLUMNS, LINES = 160, 50
ROUNDS = 7
QUIET_S = 0.04
"""More than two of Textual's frames."""
RUNS = {
    "4 ranks": {},
    "1,024 ranks, 1M steps": {"ranks": 1024, "history": 1_000_000},
    "10M events": {"steps": 2500, "operators": 1000},
}
STEPS_IN_A_DUMP = 8192
CODES = {"up": "A", "down": "B", "right": "C", "left": "D", "pageup": "5~", "pagedown": "6~"}
SCREENS = {
    "verdict": ("1", "down up"),
    "steps": ("8", "down right left + - c c up"),
    "one step": ("\r", "down right left up"),
    "ranks": ("2", "up pageup n S S pagedown d"),
    "collectives": ("3", "up pageup n right left d"),
    "stacks": ("4", "down n up"),
    "flame": ("f", "down down + - up up"),
    "timeline": ("5", "down right + d a n - up"),
    "heat map": ("w", "up right left pageup pagedown"),
    "profile": ("6", "down up right left a a"),
    "memory": ("7", "down up right left"),
}
"""The key that opens each, and a round of keys on it."""

BARE_APP = """
from textual.app import App
from textual.widgets import Static
class Bare(App):
    def compose(self):
        yield Static("MISMATCH")
Bare().run()
"""


class Terminal:
    def __init__(self, command):
        self._ours, theirs = pty.openpty()
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", LINES, COLUMNS, 0, 0))
        kept = {k: v for k, v in os.environ.items() if k not in ("COLUMNS", "LINES", "NO_COLOR")}
        environment = {**kept, "TERM": "xterm-256color"}
        self._child = subprocess.Popen(
            command, stdin=theirs, stdout=theirs, stderr=theirs, env=environment
        )
        os.close(theirs)

    def close(self):
        self._child.kill()
        self._child.wait()
        os.close(self._ours)

    def wait_for_verdict(self, kind=b"MISMATCH"):
        seen = b""
        while kind not in seen:
            seen += os.read(self._ours, 1 << 16)

    def press(self, key):
        os.write(self._ours, (f"\x1b[{CODES[key]}" if key in CODES else key).encode())

    def cpu_seconds(self):
        """Of all threads, past and present: the clock that clock_getcpuclockid(3) names."""
        return time.clock_gettime(~self._child.pid << 3 | 2)

    def peak_bytes(self):
        status = Path(f"/proc/{self._child.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024

    def is_busy(self):
        while select.select([self._ours], [], [], 0)[0]:
            os.read(self._ours, 1 << 16)
        try:
            threads = Path(f"/proc/{self._child.pid}/task").glob("*/stat")
            return any(one.read_text().rpartition(") ")[2][0] != "S" for one in threads)
        except OSError:  # a thread has just ended
            return True


def costs_of(key, terminals):
    """Processor seconds in each terminal, from the key until all is drawn and quiet."""
    before = now = [one.cpu_seconds() for one in terminals]
    for terminal in terminals:
        terminal.press(key)
    quiet_since = time.monotonic()
    while time.monotonic() - quiet_since < QUIET_S:
        time.sleep(0.005)
        earlier, now = now, [one.cpu_seconds() for one in terminals]
        if sum(one.is_busy() for one in terminals) or sum(now) - sum(earlier) > 0.0005:
            quiet_since = time.monotonic()
    return [end - start for start, end in zip(before, now, strict=True)]


def seconds(costs):
    return " / ".join(f"{cost:.2f}" for cost in costs) + " s"


def compare(what, small, large):
    """Each has a list of costs for each key. Reports the key with the worst ratio."""
    ratios = {key: paired_ratio(large[key], small[key]) for key in small}
    key = max(ratios, key=lambda one: ratios[one].value)
    times = " / ".join(f"{statistics.median(one[key]) * 1e3:.1f}" for one in (large, small))
    report_ratio(f"{what}, worst key ({key}, {times} ms)", ratios[key], 2)


def key_presses(folder, names):
    with contextlib.ExitStack() as stack:
        commands = ([sys.executable, __file__, "--show", name, folder] for name in names)
        terminals = [stack.enter_context(contextlib.closing(Terminal(one))) for one in commands]
        for terminal in terminals:
            terminal.wait_for_verdict()
        for key in ("1", "/all\r"):
            costs_of(key, terminals)
        report("Keys, over the same key with 4 ranks", " / ".join(names))
        for screen, (opening, keys) in SCREENS.items():
            report(f"{screen}: prepared in the background", seconds(costs_of(opening, terminals)))
            costs = [{} for _ in names]
            for _ in range(ROUNDS):
                for key in keys.split():
                    for own, cost in zip(costs, costs_of(key, terminals), strict=True):
                        own.setdefault(key, []).append(cost)
            for name, large in list(zip(names, costs, strict=True))[1:]:
                compare(f"  {name}", costs[0], large)
            if screen == "profile":
                report("  another rank, in the background", seconds(costs_of("]", terminals)))


def with_history(job, count):
    """Puts `count` steps before the job's, of which every 97th is slow.

    The ranks that screens draw hold all of them, and the others as many as a dump keeps.
    """
    import numpy as np

    from rankscope.core.model import tables
    from rankscope_sanitizer.memory.tables import USAGE

    latest, earlier = job.run.ranks[0].steps, tables.STEPS.rows(count)
    lengths = np.where(np.arange(count) % 97 == 50, 3, 1) * (latest["end"][0] - latest["start"][0])
    earlier["end"] = latest["start"][0] - lengths.sum() + np.cumsum(lengths)
    earlier["start"], earlier["step"] = earlier["end"] - lengths, np.arange(count)
    job.run.ranks[0].operators["step"] += count  # all ranks share this table
    for rank in job.run:
        for table in (tables.STEPS, tables.COLLECTIVES, tables.SAMPLES, tables.MEMORY, USAGE):
            rank.table(table)["step"] += count
        rank.process.step += count
    steps = np.concatenate([earlier, latest])
    for rank in job.run:
        is_drawn = rank.number < 4 or rank.number >= job.odd - 2
        rank.provide("steps", steps if is_drawn else steps[-STEPS_IN_A_DUMP:])
    return job


def show(name, folder):
    from support.tui_pilot import FakeSource
    from support.tui_runs import Job

    from rankscope_tui.app import RankscopeApp

    sizes = dict(RUNS[name])
    history = sizes.pop("history", 1000)
    job = with_history(Job(tempfile.mkdtemp(dir=folder), **sizes), history)
    RankscopeApp(FakeSource(job), None).run()


def time_to_verdict(command):
    began = time.perf_counter()
    with contextlib.closing(Terminal(command)) as terminal:
        terminal.wait_for_verdict()
        return time.perf_counter() - began


def start(folder, ranks):
    from support.simulation import Fault, Simulation

    job = Simulation(data=ranks, faults=(Fault("op", 3, 7),))
    dumps, rankscope = job.write(folder / str(ranks)), [sys.executable, "-m", "rankscope"]
    times = interleave(
        ROUNDS,
        tui=lambda: time_to_verdict([*rankscope, "tui", dumps]),
        analyze=lambda: process_cost([*rankscope, "analyze", dumps]).seconds,
        textual=lambda: time_to_verdict([sys.executable, "-c", BARE_APP]),
    )
    both = [sum(pair) for pair in zip(times["analyze"], times["textual"], strict=True)]
    ratio = paired_ratio(times["tui"], both)
    what = f"Verdict of {ranks} ranks / (analyze + Textual's start)"
    report_ratio(what, ratio, 1.5)
    report("  " + ", ".join(f"{k} {statistics.median(v):.2f} s" for k, v in times.items()), "")


def main(parts):
    with tempfile.TemporaryDirectory() as scratch:
        for count in (4, 256) if "start" in parts else ():
            start(Path(scratch), count)
        small, *large = RUNS
        if names := [
            name for name, part in zip(large, ("keys", "events"), strict=True) if part in parts
        ]:
            key_presses(scratch, [small, *names])


if __name__ == "__main__":
    if sys.argv[1:2] == ["--show"]:
        show(*sys.argv[2:])
    else:
        main(sys.argv[1:] or ["keys", "events", "start"])
