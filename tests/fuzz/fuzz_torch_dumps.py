"""Fuzzes the Flight Recorder reader from the bytes of two dumps to the verdict."""

import contextlib
import sys
import tempfile
from pathlib import Path

import atheris
from support.fuzz_coverage import instrument
from write_seeds import BETWEEN_FILES

import rankscope
from rankscope.core.errors import InputError


def read(data):
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(InputError):
        for rank, content in enumerate(data.split(BETWEEN_FILES, 1)):
            Path(folder, f"rank_{rank}").write_bytes(content)
        rankscope.analyze(rankscope.load(folder))


if __name__ == "__main__":
    instrument("rankscope_flight_recorder")
    atheris.Setup(sys.argv, read)
    atheris.Fuzz()
