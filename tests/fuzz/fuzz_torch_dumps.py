"""Fuzzes the Flight Recorder reader from the bytes of two dumps to the verdict.

pip install atheris
PYTHONPATH=tests python tests/fuzz/fuzz_torch_dumps.py -max_total_time=600 -timeout=20 CORPUS
"""

import contextlib
import pickle
import sys
import tempfile
from pathlib import Path

import atheris
from support.fuzz_coverage import instrument
from support.torch_dumps import as_json, dump, entry, stalled_job

import rankscope
import rankscope.flight_recorder.readers.torch_dumps.assembly
from rankscope.core.errors import InputError

BETWEEN_FILES = b"\n--next--\n"


def seeds():
    batch = [entry(name, 1, p2p_seq_id=1) for name in ("send 0->1", "recv 0<-1", "coalesced")]
    mixed = dump([entry("gloo:scatter", 1, group="2", pg_id=1), *batch], {"0": [0, 1], "2": [1, 0]})
    for pair in ([*stalled_job(2, 1).values()], [mixed, mixed], [mixed, dump([], {"2": [0, 1]})]):
        yield BETWEEN_FILES.join(pickle.dumps(content, 2) for content in pair)
        yield BETWEEN_FILES.join(as_json(content).encode() for content in pair)


def read(data):
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(InputError):
        for rank, content in enumerate(data.split(BETWEEN_FILES, 1)):
            Path(folder, f"rank_{rank}").write_bytes(content)
        rankscope.analyze(rankscope.load(folder))


if __name__ == "__main__":
    corpus = Path(sys.argv[-1])
    corpus.mkdir(exist_ok=True)
    for number, seed in enumerate(seeds()):
        (corpus / f"seed{number}").write_bytes(seed)
    instrument("rankscope.flight_recorder")
    atheris.Setup(sys.argv, read)
    atheris.Fuzz()
