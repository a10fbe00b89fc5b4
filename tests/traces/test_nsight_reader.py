"""Nsight Systems exports."""

import gzip

import pytest
from support.nsight_exports import ORIGIN, global_id, process_tables, write_export

import rankscope
from rankscope.core.errors import InputError
from rankscope.core.model.collectives import Op
from rankscope.core.model.tables import UNKNOWN, SpanKind


@pytest.fixture
def export(tmp_path):
    processes = process_tables(51, device=1, delay=9000), process_tables(52, device=0)
    return write_export(tmp_path / "a report?#1.sqlite", *processes)


def names(run, rows):
    return [run.strings[name] for name in rows["name"]]


def test_each_process_is_a_rank_with_its_own_launches(export):
    run = rankscope.load(export)
    assert [(rank.process.pid, rank.process.device) for rank in run] == [(52, 0), (51, 1)]
    for rank in run:
        events = rank.device_events
        assert names(run, events)[::2] == ["gemm", "Memcpy DtoH"]
        assert events[["start", "end"]][0].tolist() == (ORIGIN + 1500, ORIGIN + 2501)
        assert rank.operators["start"][events["launch"][0]] == ORIGIN + 1100 + rank.number


def test_nvtx_ranges_become_steps_operators_and_spans(export):
    run = rankscope.load(export)
    rank = run.ranks[0]
    assert rank.steps["step"].tolist() == [4]
    assert names(run, rank.operators) == ["aten::mm", "cudaLaunchKernel", "cudaLaunchKernel"]
    assert rank.operators[["kind", "correlation", "step"]][0].tolist() == (SpanKind.OPERATOR, 12, 4)
    assert names(run, rank.spans) == ["nccl:all_reduce", "epoch"]
    assert rank.spans["end"][1] == UNKNOWN


def test_collectives_line_up(export):
    run = rankscope.load(export)
    (first,), (second,) = (rank.collectives for rank in run)
    assert (first["op"], first["group"], first["seq"]) == (Op.ALL_REDUCE, second["group"], 1)
    assert second["start"] - first["start"] == 9000
    assert run.groups[first["group"]].members == (0, 1)


def test_the_file_is_not_touched(export):
    before = export.read_bytes()
    rankscope.load(export)
    assert (export.read_bytes(), list(export.parent.iterdir())) == (before, [export])


def test_a_gzipped_export(export):
    export.write_bytes(gzip.compress(export.read_bytes()))
    assert len(rankscope.load(export).ranks) == 2


def test_stated_ranks_are_used(tmp_path):
    environment = {"name": "DeviceEnvironment", "value": "LOCAL_RANK=1;RANK=5;WORLD_SIZE=8"}
    settings = {"TARGET_INFO_SYSTEM_ENV": [environment]}
    write_export(tmp_path / "a.sqlite", process_tables(51, 1), settings)
    mpi = {"MPI_RANKS": [{"globalTid": global_id(52, 52), "rank": 3}]}
    write_export(tmp_path / "b.sqlite", process_tables(52, 0), mpi)
    run = rankscope.load(tmp_path)
    assert ({rank.number: rank.process.pid for rank in run}, run.gaps) == ({3: 52, 5: 51}, [])


def test_of_two_captures_the_newer_is_read(tmp_path):
    for name, origin in (("before", ORIGIN), ("after", ORIGIN + 10**12)):
        write_export(tmp_path / f"{name}.sqlite", process_tables(51, 0), origin=origin)
    run = rankscope.load(tmp_path)
    assert run.ranks[0].steps["start"].tolist() == [ORIGIN + 10**12 + 900]
    assert "before.sqlite: it is of another run" in run.gaps[0].text


def test_a_report_gets_the_command_that_converts_it(tmp_path):
    report = tmp_path / "my run.nsys-rep"
    report.write_bytes(b"NVIDIA Tegra Profiler Report 2026@2@1\n\x0b")
    with pytest.raises(InputError, match=f"nsys export --type sqlite '{report}'"):
        rankscope.load(report)
    write_export(tmp_path / "my run.sqlite", process_tables(51, 0))
    assert rankscope.load(tmp_path).gaps == []


def test_a_cut_export_is_refused(export):
    export.write_bytes(export.read_bytes()[:1500])
    with pytest.raises(InputError, match="damaged or cut short"):
        rankscope.load(export)


def test_an_export_with_no_events_says_how_to_record(tmp_path):
    with pytest.raises(InputError, match="--trace=cuda,nvtx"):
        rankscope.load(write_export(tmp_path / "empty.sqlite"))


def test_a_trimmed_export_with_no_date_and_no_pids(tmp_path):
    kernel = {"start": 0, "end": 900, "correlationId": 5, "shortName": 2}
    call = {"start": -30, "end": -5, "correlationId": 5, "globalTid": global_id(9, 9), "nameId": 1}
    trimmed = {"CUPTI_ACTIVITY_KIND_KERNEL": [kernel], "CUPTI_ACTIVITY_KIND_RUNTIME": [call]}
    run = rankscope.load(write_export(tmp_path / "a.sqlite", trimmed, origin=None))
    ((start, end, launch),) = run.ranks[0].device_events[["start", "end", "launch"]].tolist()
    assert (end - start, launch, run.gaps) == (900, 0, [])
