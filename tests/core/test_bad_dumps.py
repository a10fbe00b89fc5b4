"""Dumps that are missing, foreign, newer, cut short or damaged."""

import gzip
import shutil
import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.command_line import rankscope_cli
from support.effort import scaled
from support.simulation import Fault, Simulation

import rankscope
from rankscope.core.dump.dump_file import DumpFile
from rankscope.core.inputs.reading import InputFile


def write_job(folder, *faults):
    folder.mkdir(exist_ok=True)
    dumps = Simulation(data=4, faults=faults).play()
    return [dump.write(folder / f"rank{dump.rank}.rsdump") for dump in dumps]


def kinds(folder):
    return [(one.kind, one.culprits) for one in rankscope.analyze(rankscope.load(folder))]


def refusal(path):
    reply = rankscope_cli("analyze", path)
    assert (reply.status, reply.stdout, reply.stderr.count("\n")) == (2, "", 1)
    return reply.stderr


def test_an_empty_folder_and_a_missing_path_are_named(tmp_path):
    assert f"{tmp_path}: the folder is empty" in refusal(tmp_path)
    assert f"{tmp_path / 'gone'}: No such file" in refusal(tmp_path / "gone")


def test_a_file_that_is_no_dump_is_named(tmp_path):
    (tmp_path / "model.bin").write_bytes(bytes(range(256)) * 10)
    assert "model.bin: nothing in it was understood: not a dump" in refusal(tmp_path / "model.bin")


def test_a_newer_format_is_refused_even_among_good_dumps(tmp_path):
    newer = write_job(tmp_path)[2]
    newer.write_bytes(newer.read_bytes()[:8] + b"\x02" + newer.read_bytes()[9:])
    assert f"{newer}: dump format 2 is newer" in refusal(tmp_path)


def test_a_dump_cut_short_gives_what_is_intact_and_a_gap(tmp_path):
    dump = Simulation(data=4, faults=(Fault("dtype", 1, 3),)).play()
    paths = [one.write(tmp_path / f"{one.rank}.rsdump") for one in dump]
    rings = DumpFile(InputFile(paths[1], "")).sections["collectives"]
    paths[1].write_bytes(paths[1].read_bytes()[: rings.offset + 12 * rings.slot_bytes + 5])
    assert kinds(tmp_path) == [("mismatch", (1,)), ("gap", ())]
    assert len(rankscope.load(tmp_path).ranks[1].collectives) == 12


def test_a_rank_whose_dump_is_cut_is_not_blamed_for_what_is_missing(tmp_path):
    paths = write_job(tmp_path, Fault("stall", 1, 5))
    rings = DumpFile(InputFile(paths[2], "")).sections["collectives"]
    paths[2].write_bytes(paths[2].read_bytes()[: rings.offset + 100])
    assert kinds(tmp_path) == [("stall", (1,)), ("gap", ())]


def test_half_written_records_and_dumps_are_gaps(tmp_path):
    paths = write_job(tmp_path)
    rings = DumpFile(InputFile(paths[0], "")).sections["collectives"]
    with paths[0].open("r+b") as file:
        file.seek(rings.offset + 5 * rings.slot_bytes)
        file.write(bytes(6 * rings.slot_bytes))
    paths[3].write_bytes(bytes(40_000))
    assert [one.summary for one in rankscope.analyze(rankscope.load(tmp_path))] == [
        f"Left out {paths[3]}: its process died before it had written the dump's header",
        "Rank 0: some collectives are damaged or half-written",
        "Rank 3: no record in this input",
    ]


def test_renamed_compressed_archived_and_doubled_dumps_give_the_same_verdict(tmp_path):
    paths = write_job(tmp_path / "job", Fault("op", 2, 5))
    with zipfile.ZipFile(tmp_path / "job.zip", "w") as archive:
        for path in paths:
            archive.writestr(f"../{path.name}", path.read_bytes())
    shutil.copy(paths[0], tmp_path / "job/rank0 (copy).rsdump")
    paths[1].rename(paths[1].with_suffix(".txt"))
    paths[2].write_bytes(gzip.compress(paths[2].read_bytes()))
    assert kinds(tmp_path / "job") == kinds(tmp_path / "job.zip") == [("mismatch", (2,))]


def test_text_from_a_dump_reaches_the_terminal_as_text(tmp_path):
    dumps = Simulation(data=2).play()
    stack = dumps[1].stack(("/srv/[bold]\x1b[2J.py", 1, "main"))
    dumps[1].exit = None
    dumps[1].note(
        "exception", dumps[1].last_seen, type="Oops", message="\x1b]0;x\x07[red]", stack=stack
    )
    for dump in dumps:
        dump.write(tmp_path / str(dump.rank))
    shown = rankscope_cli("analyze", tmp_path).stdout
    assert "\x1b" not in shown and r"\x1b]0;x\x07[red]" in shown and r"[bold]\x1b[2J.py" in shown


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return write_job(tmp_path_factory.mktemp("damaged"), Fault("raise", 1, 5))


@settings(max_examples=scaled(60, 600))
@given(
    st.lists(
        st.tuples(st.floats(0, 0.999), st.binary(min_size=1, max_size=8)), min_size=1, max_size=6
    )
)
def test_no_damage_gives_a_traceback(originals, damage):
    original = originals[1].read_bytes()
    data = bytearray(original)
    used = [at for at, byte in enumerate(original) if byte]
    for share, junk in damage:
        at = used[int(share * len(used))]
        data[at : at + len(junk)] = junk
    originals[1].write_bytes(data)
    try:
        assert rankscope_cli("analyze", originals[1].parent).status in (0, 1, 2)
    finally:
        originals[1].write_bytes(original)
