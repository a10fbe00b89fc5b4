"""Fuzzes the log reader from the bytes of a log to the verdict."""

import contextlib
import random
import sys
import tempfile

import atheris
from support.fuzz_coverage import instrument
from write_seeds import logs

import rankscope
from rankscope.core.errors import InputError

KNOWN_LINES = [line for log in logs() for line in log.splitlines()]


def mutate(data, most_bytes, seed):
    """Changing bytes alone would seldom reorder lines, and their order is what scanners track."""
    chooser = random.Random(seed)
    lines = data.split(b"\n")
    place = chooser.randrange(len(lines))
    how = chooser.randrange(6)
    if how == 0:
        del lines[place : place + chooser.randint(1, 8)]
    elif how == 1:
        lines.insert(place, chooser.choice(lines + KNOWN_LINES))
    elif how == 2:
        lines[place] = atheris.Mutate(lines[place] or b" ", 4096)
    else:
        return atheris.Mutate(data or b" ", most_bytes)
    return b"\n".join(lines)[:most_bytes]


def read(data):
    with tempfile.NamedTemporaryFile() as file, contextlib.suppress(InputError):
        file.write(data)
        file.flush()
        rankscope.analyze(rankscope.load(file.name))


if __name__ == "__main__":
    instrument("rankscope_flight_recorder")
    atheris.Setup(sys.argv, read, custom_mutator=mutate)
    atheris.Fuzz()
