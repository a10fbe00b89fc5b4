"""Archives that are damaged, hostile or packed in a way that is not read."""

import gzip
import io
import lzma
import random
import tarfile
import zipfile

import pytest
from support import dump_damage
from support.effort import scaled
from support.job_logs import CRASH, STALL

import rankscope
from rankscope.core.errors import InputError
from rankscope.core.inputs import archives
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
    for seed in range(count := scaled(40, 150)):
        contents = [CRASH.encode(), STALL.encode()]
        dump_damage.write_damaged_archive(tmp_path, contents, random.Random(seed))
        read += dump_damage.use_every_command(tmp_path)
    assert count / 8 < read < count


def write_tar(path, members, form=tarfile.GNU_FORMAT):
    with tarfile.open(path, "w:gz", format=form) as archive:
        for name, content in members:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


@pytest.fixture
def small_limit(monkeypatch):
    monkeypatch.setattr(archives, "STREAMED", archives.STREAMED._replace(free_bytes=1 << 20))


@pytest.mark.parametrize("form", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_long_name_is_refused_before_it_is_read(tmp_path, form):
    write_tar(tmp_path / "job.tgz", [("a", b""), ("n" * 20_000, CRASH.encode())], form)
    with pytest.raises(InputError, match="a header of over 16 KiB"):
        rankscope.load(tmp_path / "job.tgz")


@pytest.mark.parametrize(
    "members",
    [
        [("zeros.log", bytes(4 << 20))],
        [(".hidden", bytes(4 << 20))],
        [(".hidden", b"")] * 600,
        [("a.log.gz", gzip.compress(bytes(1 << 20)))] * 20,
    ],
    ids=["zeros", "hidden and large", "hidden and many", "packed twice"],
)
def test_a_tar_expands_no_further_than_a_gz_may(tmp_path, small_limit, members):
    write_tar(tmp_path / "job.tgz", members)
    files = inputs.Inputs()
    files.add(str(tmp_path / "job.tgz"))
    assert "expands over 500 times" in str(files.problems[0])


@pytest.mark.parametrize(
    ("method", "cause"), [(zipfile.ZIP_DEFLATED, "expands over"), (zipfile.ZIP_BZIP2, "bzip2")]
)
def test_nor_does_a_zip(tmp_path, small_limit, method, cause):
    with zipfile.ZipFile(tmp_path / "job.zip", "w", method) as archive:
        archive.writestr("job.log", b"a" * (4 << 20))
    with pytest.raises(InputError, match=cause):
        rankscope.load(tmp_path / "job.zip")
