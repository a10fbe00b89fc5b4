"""Archives that are damaged, hostile or packed in a way that is not read."""

import io
import lzma
import random
import tarfile

import pytest
from support import dump_damage
from support.job_logs import CRASH, STALL

import rankscope
from rankscope.core.errors import InputError
from rankscope.core.inputs import paths as inputs


def header(size, kind=tarfile.REGTYPE, expands_to=0):
    member = tarfile.TarInfo("job.log")
    member.size, member.type = size, kind
    data = bytearray(member.tobuf(tarfile.GNU_FORMAT))
    data[483:495] = tarfile.itn(expands_to, 12, tarfile.GNU_FORMAT)
    return dump_damage.with_checksum(data)


@pytest.mark.parametrize(
    "damaged",
    [header(1 << 60, b"S"), header(-512), header(0, b"S", expands_to=1 << 35)],
    ids=["far past the end", "negative", "sparse"],
)
def test_a_size_that_would_take_for_ever_is_refused(tmp_path, damaged):
    (tmp_path / "job.tar").write_bytes(header(0) + damaged + bytes(1024))
    with pytest.raises(InputError, match="cannot be read to its end"):
        rankscope.load(tmp_path / "job.tar")


def test_what_comes_before_a_cut_is_read(tmp_path):
    with tarfile.open(tmp_path / "job.tar.gz", "w:gz") as archive:
        for name, content in (("a.log", CRASH.encode()), ("b", random.Random(0).randbytes(99_999))):
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    (tmp_path / "job.tar.gz").write_bytes((tmp_path / "job.tar.gz").read_bytes()[:-500])
    run = rankscope.load(tmp_path)
    assert run.ranks[1].ending.error_type == "KeyError"
    assert "cannot be read to its end" in run.gaps[0].text


def test_another_packing_is_named(tmp_path):
    (tmp_path / "job").write_bytes(lzma.compress(CRASH.encode()))
    with pytest.raises(InputError, match="packed with xz; unpack it first"):
        rankscope.load(tmp_path)


def test_a_folder_past_the_limit_is_refused_and_not_read_in_part(tmp_path, monkeypatch):
    monkeypatch.setattr(inputs, "MOST_FILES", 2)
    for name in "abc":
        (tmp_path / name).write_text(CRASH)
    with pytest.raises(InputError, match="give the job's own folder"):
        rankscope.load(tmp_path)


def test_no_damage_gives_a_traceback(tmp_path):
    read = 0
    for seed in range(150):
        contents = [CRASH.encode(), STALL.encode()]
        dump_damage.write_damaged_archive(tmp_path, contents, random.Random(seed))
        read += dump_damage.use_every_command(tmp_path)
    assert 20 < read < 150
