"""Gzip, and the rank in a file's name."""

import gzip
import random

import pytest

from rankscope.core.errors import InputError
from rankscope.core.inputs.file_names import rank_in_name
from rankscope.core.inputs.inflating import HELD_IN_MEMORY
from rankscope.core.inputs.reading import HEAD_BYTES, InputFile

CONTENT = random.Random(0).randbytes(700_000)


@pytest.fixture
def file_of(tmp_path):
    def file_of(data):
        (tmp_path / "file").write_bytes(data)
        return InputFile(tmp_path / "file", "file")

    return file_of


def test_gzip_reads_like_the_plain_file(file_of):
    file = file_of(gzip.compress(CONTENT[:9], 1) + gzip.compress(CONTENT[9:], 1))
    assert file.head() == CONTENT[:HEAD_BYTES]
    assert b"".join(file.pieces()) == CONTENT
    with file.open() as stream:
        for offset in (600_000, 5, 699_990, 800_000, 0):
            stream.seek(offset)
            assert stream.read(100) == CONTENT[offset : offset + 100]


def test_gzip_that_is_cut_short_gives_what_it_holds(file_of):
    with file_of(gzip.compress(CONTENT, 1)[:300_000]).open() as stream:
        content = stream.read()
    assert len(content) > 299_000 and CONTENT.startswith(content)


def test_only_a_sparse_file_may_be_mostly_zeros(file_of):
    file = file_of(gzip.compress(bytes(1 << 20)) * 70)
    with file.open() as stream:
        assert stream.seek(1 << 40) == 70 << 20
    with pytest.raises(InputError, match="expands over 200 times"):
        list(file.pieces(limit=HELD_IN_MEMORY))
    with (
        file_of(gzip.compress(b"x" * (1 << 20)) * 70).open() as stream,
        pytest.raises(InputError, match="expands over 500 times"),
    ):
        stream.seek(1 << 40)


@pytest.mark.parametrize(
    ("name", "rank"),
    [
        ("rank9_local_rank1", 9),
        ("local_rank1_rank9.log", 9),
        ("node_rank_1.log", None),
        ("lora_rank_8/train.log", None),
        ("logs/rank-3/stderr.log", 3),
        ("rank_2/logs/train.log", None),
        ("rank_0\\RANK=12.json", 12),
        ("rank-0.Apr_03_18_51_38.1102.pt.trace.json.gz", 0),
        ("rank_1700000000.log", None),
    ],
)
def test_the_rank_in_a_name(name, rank):
    assert rank_in_name(name) == rank
