"""Loading, following a running job, empty inputs and unusual terminals."""

import asyncio
import threading

from support.command_line import rankscope_cli
from support.tui_pilot import FakeSource, User, opened
from support.tui_runs import Job

from rankscope.core.errors import InputError
from rankscope.core.model.process import Ending, Fate
from rankscope.core.model.run import Run
from rankscope_tui.app import RankscopeApp


async def test_progress_shows_and_keys_work_while_it_loads(job):
    release = threading.Event()

    def load(progress):
        progress("rank3.dump", 1, 4)
        release.wait()
        return job.run, job.findings

    async with RankscopeApp(FakeSource(load), None).run_test() as pilot:
        user = User(pilot)
        try:
            await user.wait_for("rank3.dump")
            assert "25%" in user.text
            await pilot.press("slash", "e", "2")
        finally:
            release.set()
        await user.settle()
        assert "4 ranks on 1 host" in user.text


async def test_an_unreadable_input_ends_the_app_with_its_error():
    error = InputError("dumps", "the folder is empty")

    def load(progress):
        raise error

    app = RankscopeApp(FakeSource(load), None)
    assert await asyncio.wait_for(app.run_async(headless=True), 600) is error


async def test_following_keeps_the_place(tmp_path):
    state = {"steps": 20}

    def load(progress):
        if state["steps"] is None:
            raise InputError("dumps", "gone")
        fate = Fate.RUNNING if state["steps"] < 40 else Fate.VANISHED
        return Job(tmp_path, steps=state["steps"], fate=fate)(progress)

    async def advance(steps):
        state["steps"] = steps
        user.app.follower.read_now()
        await user.settle()

    async with opened(load) as user:
        assert user.lines[0].endswith("● live")
        await user.press("3", "pageup", "up")
        before = user.lines[3:15]
        await advance(30)
        assert "First divergence, at 61" in user.text
        assert [line[:78].rstrip() for line in user.lines[3:15]] == [
            line[:78].rstrip() for line in before
        ]
        await advance(None)
        assert user.lines[0].endswith("stale") and "at 61" in user.text
        await user.press("p")
        await advance(35)
        assert user.lines[0].endswith("paused") and "at 61" in user.text
        state["steps"] = 40
        await user.press("p")
        assert user.lines[0].endswith("Steps") and "at 81" in user.text


async def test_a_running_job_is_read_again_by_itself(tmp_path, eager):
    jobs = [Job(tmp_path, steps=9), Job(tmp_path, steps=5, fate=Fate.RUNNING)]
    async with opened(lambda progress: jobs.pop()(progress)) as user:
        await user.wait_for("MISMATCH at step 9")
        assert not jobs


async def test_a_finished_input_is_read_again_on_request(tmp_path):
    jobs = [Job(tmp_path, steps=9), Job(tmp_path, steps=5)]
    async with opened(lambda progress: jobs.pop()(progress)) as user:
        assert "MISMATCH at step 5" in user.text
        await user.press("ctrl+r")
        assert "MISMATCH at step 9" in user.text


async def test_screens_without_data_say_how_to_record_it():
    async with opened((Run(), [])) as user:
        assert "do not show how the job ended" in user.text
        await user.press("enter", "o", "down")
        for key in ("2", "3", "4", "f", "5", "w", "6", "7", "8"):
            await user.press(key, "enter", "right_square_bracket")
            assert "rankscope run" in user.text, key


async def test_a_job_that_has_ended_is_not_told_to_record_its_stacks(tmp_path):
    job = Job(tmp_path, fate=Fate.EXITED)
    for rank in job.run:
        rank.threads, rank.ending = [], Ending(Fate.EXITED)
    async with opened((job.run, [])) as user:
        await user.press("4")
        assert "Every rank has ended" in user.text and "Record the job" not in user.text


async def test_no_color_and_a_tiny_terminal(job, monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    async with opened(job, (30, 8)) as user:
        for key in ("2", "3", "4", "f", "5", "w", "6", "7", "8", "enter"):
            await user.press(key, "right")
            strips = user.app.screen._compositor.render_strips()
            styles = [segment.style for strip in strips for segment in strip if segment.style]
            colours = {one for style in styles for one in (style.color, style.bgcolor) if one}
            assert all(colour.is_default for colour in colours), key


def test_without_a_terminal_it_points_to_analyze():
    reply = rankscope_cli("tui", "my dumps")
    assert (reply.status, reply.stdout) == (2, "")
    assert reply.stderr.endswith("try: rankscope analyze 'my dumps'\n")
