"""A trace of many ranks is cut to what a viewer can open, and says so."""

import json
from collections import defaultdict

import pytest
from support.large_jobs import CULPRIT, write_job

import rankscope
from rankscope_profiler.export import abridging, export
from rankscope_profiler.export.drawing import FIRST_PID

WORLD, CALLS, MOST_EVENTS = 80, 400, 4000


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("many") / "job"
    return rankscope.load(write_job(folder, WORLD, "mismatch", calls=CALLS))


@pytest.fixture(autouse=True)
def small_viewer(monkeypatch):
    monkeypatch.setattr(abridging, "MOST_EVENTS", MOST_EVENTS)


def collectives_by_rank(path):
    calls = defaultdict(list)
    for event in json.loads(path.read_text())["traceEvents"]:
        if event.get("cat") == "collective":
            calls[event["pid"] - FIRST_PID].append(event["args"])
    return calls


def test_it_keeps_the_culprit_a_typical_rank_the_finding_and_the_end(run, tmp_path):
    path = tmp_path / "trace.json"
    with pytest.warns(UserWarning, match=f"has all of ranks 0,{CULPRIT}. Of ranks 1-76,78-79 it"):
        rankscope.export(run, path)
    calls = collectives_by_rank(path)
    assert len(calls[0]) == len(calls[CULPRIT]) == CALLS
    assert len(calls) == WORLD and sum(map(len, calls.values())) <= MOST_EVENTS
    in_world_group = {call["seq"] for call in calls[5] if call["inputs"] == "float32[8]"}
    assert {25, 50} <= in_world_group and 10 not in in_world_group
    assert "--ranks" in path.read_text()


def test_ranks_that_are_asked_for_are_whole(run, tmp_path):
    written = export(run, tmp_path / "trace.json", ranks=range(12))
    counts = [len(calls) for calls in collectives_by_rank(tmp_path / "trace.json").values()]
    assert counts == [CALLS] * 12 and not written.left_out


def test_a_few_steps_of_all_ranks_are_whole(run, tmp_path):
    written = export(run, tmp_path / "trace.json", steps=[3])
    counts = [len(calls) for calls in collectives_by_rank(tmp_path / "trace.json").values()]
    assert counts == [8] * WORLD and not written.left_out


def test_ranks_beyond_what_a_viewer_can_list_are_named(run, tmp_path, monkeypatch):
    monkeypatch.setattr(abridging, "_MOST_RANKS", 10)
    written = export(run, tmp_path / "trace.json", findings=rankscope.analyze(run))
    assert sorted(collectives_by_rank(tmp_path / "trace.json")) == [*range(9), CULPRIT]
    assert "It leaves out ranks 9-76,78-79." in written.left_out
