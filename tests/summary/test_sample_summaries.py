"""`summary` on the public traces, whose figures were computed independently."""

import functools
import json

import pytest
from support.command_line import rankscope_cli
from support.samples import ROOT, shared


def cases():
    path = ROOT.parent / "shared/data/cases.json"
    found = json.loads(path.read_text()) if path.exists() else [{"path": "kineto/absent"}]
    return [case for case in found if case["path"].startswith(("kineto/", "nsys/"))]


@functools.cache
def summary_of(path):
    return rankscope_cli("summary", shared(f"data/{path}"), "--json").json()


@pytest.mark.parametrize("case", cases(), ids=lambda case: case["path"])
def test_gpu_figures_are_exact(case):
    found = [rank["gpu"] for rank in summary_of(case["path"])["ranks"] if rank["gpu"]]
    assert {key: sum(gpu[key] for gpu in found) for key in case["gpu"]} == case["gpu"]


@pytest.mark.parametrize("case", cases(), ids=lambda case: case["path"])
def test_the_parts_add_up(case):
    summary = summary_of(case["path"])
    if path := summary["critical_path"]:
        assert sum(part["time_ns"] for part in path["parts"]) == path["time_ns"]
    for rank in summary["ranks"]:
        if steps := rank["steps"]:
            parts = [time for time in steps["breakdown"].values() if time is not None]
            assert min(parts) >= 0
            assert sum(parts) == steps["mean_ns"]
        for cost in rank["operators"] or ():
            assert 0 <= cost["self_ns"] <= cost["total_ns"]


def test_the_others_wait_for_rank_7_of_dlrm():
    assert summary_of("kineto/v100_dlrm_8ranks")["waited_for"]["rank"] == 7
    text = rankscope_cli("summary", shared("data/kineto/v100_dlrm_8ranks")).stdout
    assert text.startswith("The other ranks wait for rank 7\n")


def test_a_gpu_that_never_idles_gets_no_hint():
    assert summary_of("kineto/v100_ns_resolution.json.gz")["hints"] == []


def test_a_snapshot_says_which_lines_hold_the_peak():
    memory = summary_of("memory/windows.pickle")["ranks"][0]["memory"]
    held = sum(line["bytes"] for line in memory["holders"]["lines"])
    assert held == pytest.approx(memory["peak_allocated_bytes"], rel=0.01)
    assert "allocated at" in rankscope_cli("summary", shared("data/memory/windows.pickle")).stdout
