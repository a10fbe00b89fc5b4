"""Keeps what a release promises: its examples, their dumps, and what it read and printed.

usage: python tests/contract/record_release.py

test_releases.py holds every later version to the archive that this writes. Never replace one.
"""

import io
import json
import shutil
import tarfile
import tempfile
from pathlib import Path

from record_dumps import TESTS, keep, lay_out, run

import rankscope
from rankscope.core.model import tables

RUN = "-m rankscope run"
TORCHRUN = "python3 -m torch.distributed.run --nproc-per-node 2 --master-port 29500"
COMMANDS = {
    "hang": f"{RUN} --hang-after 5 --abort-on-hang -- {TORCHRUN} examples/hang.py",
    "leak": f"{RUN} --sanitize leaks -- python3 examples/leak.py",
    "profiled_loop": "examples/profiled_loop.py",
}


def contents_of(dumps):
    """For each rank, the number of rows in each table and of its notes."""
    every_table = [table for table in vars(tables).values() if isinstance(table, tables.Table)]
    contents = {}
    for rank in rankscope.load(dumps):
        counts = {table.name: len(rank.table(table)) for table in every_table}
        contents[rank.number] = {**counts, "notes": len(rank.notes)}
    return contents


def main():
    with tempfile.TemporaryDirectory() as scratch:
        srv = Path(scratch)
        lay_out(srv)
        release = srv / "release"
        for folder in (srv / "job", release):
            shutil.copytree(TESTS.parent / "examples", folder / "examples")
        shutil.copy(TESTS / "contract/json_keys.txt", release)
        for name, command in COMMANDS.items():
            run(srv, *command.split())
            dumps = release / name / "dumps"
            dumps.mkdir(parents=True)
            for dump in (srv / "job/dumps").glob("*.rsdump"):
                shutil.move(dump, dumps)
            (release / name / "contents.json").write_text(json.dumps(contents_of(dumps)))
        packed = io.BytesIO()
        with tarfile.open(fileobj=packed, mode="w") as archive:
            archive.add(release, ".")
    keep(packed.getvalue(), TESTS / f"contract/releases/{rankscope.__version__}.tar.gz")


if __name__ == "__main__":
    main()
