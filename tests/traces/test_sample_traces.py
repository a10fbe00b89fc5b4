"""The public traces give the counts and durations that were computed from them independently."""

import functools
import json

import numpy as np
import pytest
from support.samples import ROOT, shared

import rankscope
from rankscope.core.model.tables import DeviceKind


def cases():
    path = ROOT.parent / "shared/data/cases.json"
    found = json.loads(path.read_text()) if path.exists() else [{"path": "kineto/absent"}]
    return [case for case in found if case["path"].startswith(("kineto/", "nsys/"))]


@functools.cache
def load(path):
    return rankscope.load(shared(f"data/{path}"))


@pytest.mark.parametrize("case", cases(), ids=lambda case: case["path"])
def test_kernels_are_exact(case):
    events = np.concatenate([rank.device_events for rank in load(case["path"])])
    kernels = events[events["kind"] == DeviceKind.KERNEL]
    assert not events["flags"].any()
    assert len(kernels) == case["gpu"]["kernels"]
    assert (kernels["launch"] >= 0).sum() == case["gpu"]["kernels_with_launch"]
    assert (kernels["end"] - kernels["start"]).sum() == case["gpu"]["kernel_ns"]
