"""Perfetto finds in the export of each public sample exactly what the run holds."""

import pytest
from support.effort import scaled
from support.samples import ROOT, shared
from support.trace_processor import FORMATS, assert_same_as_run

import rankscope
from rankscope_profiler.export import export


def samples():
    data = ROOT.parent / "shared/data"
    paths = [*data.glob("kineto/*"), *data.glob("nsys/*"), *data.glob("flight/nccl_lock*")]
    traces = sorted(data.glob("kineto/*"), key=lambda path: path.stat().st_size)
    paths = scaled([*traces[1:2], *data.glob("flight/nccl_lock*")][:2], paths)
    return sorted(str(path.relative_to(data)) for path in paths) or ["kineto/absent"]


@pytest.mark.parametrize("sample", samples())
def test_both_formats_hold_the_run(sample, tmp_path):
    run = rankscope.load(shared(f"data/{sample}"))
    findings = rankscope.analyze(run)
    for suffix in FORMATS:
        export(run, tmp_path / f"trace.{suffix}", findings=findings)
        assert_same_as_run(tmp_path / f"trace.{suffix}", run)
