"""The UI beside a job that starts, runs and stops moving."""

import asyncio
import itertools
import re
import sys

import pytest
from support.jobs import RANKS_SCRIPT, started, under_run, write_script
from support.tui_jobs import FINE_TUNE
from support.tui_pilot import FakeSource, User, opened
from support.tui_runs import Job, Training

from rankscope.core.errors import InputError
from rankscope.core.model.process import Capability, Ending, Fate
from rankscope.tui_source import PathSource
from rankscope_tui import following
from rankscope_tui.app import RankscopeApp
from rankscope_tui.models.standing import standstills
from rankscope_tui.reading import NoDumpYet

PAUSE_NS = int(following.SHORTEST_PAUSE_S * 1e9)


async def test_it_waits_for_the_first_dump_and_then_shows_a_stuck_rank(tmp_path, eager):
    script = write_script(tmp_path, FINE_TUNE)
    command = [sys.executable, write_script(tmp_path, RANKS_SCRIPT, "launcher.py"), 2, script]
    async with opened(tmp_path / "dumps") as user:
        assert "Waiting for the first dump" in user.text
        with started(under_run(command, "--hang-after", "3600"), tmp_path, {"STEPS": "100000"}):
            await user.wait_for("steps/")
            assert user.lines[0].endswith("● live")
            (tmp_path / "stall").touch()
            await user.wait_for("Rank 1 has stood still", "Rank 0 has waited")
            line = FINE_TUNE[: FINE_TUNE.index("# stalls")].count("\n") + 1
            await user.wait_for(f"s at job.py:{line} in fetch_batch")
            await user.press("p", "2")
            assert re.search(r" 0  ○ waiting +[\d.]+ s .*\n.* 1  ● running +[\d.]+ s ", user.text)


async def test_a_standstill_shows_within_three_seconds(tmp_path):
    """The reading that shows it comes one pause later at most."""
    async with opened(Training(tmp_path, waited=2 * 10**9 - PAUSE_NS)) as user:
        assert "Rank 2 has stood still for 1.14 s at train.py:13" in user.text
        assert "Ranks 0-1,3 have waited 1.00 s in all_reduce" in user.text
        await user.press("enter")
        assert "train.py:13" in user.cursor_line


def test_a_rank_whose_heartbeat_stops_stands_still_by_the_clock(tmp_path):
    run = Training(tmp_path).run
    for rank in run:
        rank.capabilities = Capability.HEARTBEAT
    seen = run.ranks[0].process.last_seen
    assert not standstills(run, seen + 10**9)
    assert standstills(run, seen + 9 * 10**9)[0] == (9 * 10**9, False, True)


async def test_calls_in_flight_are_no_divergence_until_a_rank_stands_still(tmp_path):
    jobs = [Training(tmp_path, waited=5 * 10**9), Training(tmp_path)]
    async with opened(lambda progress: jobs.pop()(progress)) as user:
        assert "stood still" not in user.text
        await user.press("3")
        assert "▼ ranks 0-3" in user.text and "→ all_reduce" in user.cursor_line
        assert not {"≠", "∅", "○"} & set(user.text)
        await user.press("ctrl+r")
        assert "∅ not issued" in user.cursor_line


async def test_a_rank_that_has_exited_is_not_waiting(tmp_path):
    job = Training(tmp_path, waited=5 * 10**9)
    job.run.ranks[0].ending = Ending(Fate.VANISHED, stopped_by_us=True)
    async with opened(job) as user:
        await user.press("2")
        assert "□ exited" in user.cursor_line and "was in all_reduce" in user.cursor_line
        assert "○ 2 waiting" in user.text


@pytest.mark.parametrize(
    ("keys", "shown"),
    [("8", "─ Step {last} "), ("3", "▶  {calls} "), ("5", "step {last}"), ("5 w", "{last} ─")],
)
async def test_a_screen_follows_the_job_until_the_user_moves(tmp_path, keys, shown):
    sizes = [90, 80, 70, 62]

    def is_at(steps):
        return shown.format(last=steps - 1, calls=2 * steps + 1) in user.text

    async def advance():
        user.app.follower.read_now()
        await user.settle()

    async with opened(lambda progress: Training(tmp_path, steps=sizes.pop())(progress)) as user:
        await user.press(*keys.split())
        await advance()
        assert is_at(70)
        await user.press("left")
        await advance()
        assert not is_at(80)
        await user.press("end")
        await advance()
        assert is_at(90)


async def test_a_job_that_starts_again_is_picked_up(tmp_path, eager):
    jobs = [Job(tmp_path, steps=9), Job(tmp_path, steps=5)]
    source = FakeSource(lambda progress: jobs.pop()(progress))
    async with RankscopeApp(source, None).run_test() as pilot:
        user = User(pilot)
        await user.wait_for("MISMATCH at step 5")
        source.dump_names = lambda: frozenset(["new.rsdump"])
        await user.wait_for("MISMATCH at step 9")


def test_findings_are_kept_between_quick_readings_but_not_past_the_end(tmp_path, monkeypatch):
    runs = [
        Job(tmp_path, steps=5).run,
        *(Job(tmp_path, steps=5, fate=Fate.RUNNING).run for _ in "1234"),
    ]
    analyzed = []
    monkeypatch.setattr("rankscope.tui_source.load_run", lambda *_: runs.pop())
    monkeypatch.setattr(
        "rankscope.tui_source.find_all", lambda run: analyzed.append(len(runs)) or []
    )
    for name in ("_PAUSE_PER_ANALYSIS", "_PAUSE_PER_ANALYSIS_WHILE_RANKS_WAIT"):
        monkeypatch.setattr(f"rankscope.tui_source.{name}", 1e12)
    monkeypatch.setattr("time.thread_time", itertools.count().__next__)
    source = PathSource([str(tmp_path)])
    for in_haste in (False, True, True, False, True):
        source.read(lambda *_: None, None, in_haste)
    assert analyzed == [4, 3, 1, 0]


async def test_to_quit_while_it_waits_gives_the_reason(tmp_path):
    async def quit_once_waiting(pilot):
        await User(pilot).wait_for("Waiting for the first dump")
        await pilot.press("q")

    app = RankscopeApp(PathSource([str(tmp_path / "dumsp")]), None)
    error = await asyncio.wait_for(app.run_async(headless=True, auto_pilot=quit_once_waiting), 600)
    assert "dumsp: No such file" in str(error)


def test_it_does_not_wait_for_what_no_job_would_mend(tmp_path):
    (tmp_path / "notes.txt").write_text("no dump")
    for path in (tmp_path, tmp_path / "notes.txt", tmp_path / "trace.json"):
        with pytest.raises(InputError) as raised:
            PathSource([str(path)]).read(lambda *_: None, None, False)
        assert not isinstance(raised.value, NoDumpYet)
