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
