import gzip
import os
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankscope.core.errors import InputError
from rankscope.core.inputs import unpickling
from rankscope.core.inputs.reading import InputFile
from rankscope.core.inputs.unpickling import pickle_mentions, read_whole, unpickle

SCALARS = (
    st.none()
    | st.booleans()
    | st.integers(-(2**70), 2**70)
    | st.floats(allow_nan=False)
    | st.text()
)
PLAIN = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(SCALARS, inner),
    max_leaves=20,
)


@given(PLAIN, st.integers(2, 5))
def test_plain_data_comes_back(value, protocol):
    assert unpickle(pickle.dumps(value, protocol), "file") == value


@given(PLAIN, st.data())
def test_a_damaged_pickle_gives_data_or_a_named_error(value, data):
    damaged = bytearray(pickle.dumps(value, 2))
    damaged[data.draw(st.integers(0, len(damaged) - 1))] = data.draw(st.integers(0, 255))
    try:
        unpickle(bytes(damaged), "file")
    except InputError as error:
        assert error.name == "file"


def test_shared_objects_stay_shared():
    frame = {"name": "main"}
    loaded = unpickle(pickle.dumps([frame] * 2500), "file")
    assert len(loaded) == 2500
    assert loaded[0] is loaded[-1]


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_a_global_is_refused_by_name_and_never_called(tmp_path, protocol):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(InputError, match=r"names the global \w+\.mkdir"):
        unpickle(pickle.dumps({"entries": MakesAFolder()}, protocol), "file")
    assert not (tmp_path / "made").exists()


def doubling(levels):
    value = ()
    for _ in range(levels):
        value = (value, value)
    return value


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"\x80\x02)" + b"\x85" * 200_000 + b".", "nested more than 100 deep"),
        (b"\x80\x02]q\x00h\x00a.", "nested more than 100 deep"),
        (pickle.dumps(doubling(60)), "expand to more than"),
        (b"\x80\x02Nr\xff\xff\xff\x7f.", "numbered out of order"),
        (b"\x80\x04X\xff\xff\xff\xff", "cut short"),
        (b"\x80\x02}]Ns.", "unhashable"),
    ],
    ids=["deep", "cycle", "doubling", "memo", "length", "key"],
)
def test_limits(data, cause):
    with pytest.raises(InputError, match=cause):
        unpickle(data, "file")


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_head_tells_the_keys(protocol):
    head = pickle.dumps({"segments": ["entries_and_more"] * 99}, protocol)[:60]
    assert pickle_mentions(head, "device_traces", "segments")
    assert not pickle_mentions(head, "entries")
    assert not pickle_mentions(head[1:], "segments")


def test_gzip_is_opened_up_to_a_limit(tmp_path, monkeypatch):
    path = tmp_path / "dump.gz"
    path.write_bytes(gzip.compress(bytes(1 << 20)))
    assert read_whole(InputFile(path, "dump.gz")) == bytes(1 << 20)
    monkeypatch.setattr(unpickling, "LARGEST_PICKLE", 1 << 19)
    with pytest.raises(InputError, match="larger than the limit"):
        read_whole(InputFile(path, "dump.gz"))
