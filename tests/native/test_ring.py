import importlib.util
import platform
import random
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support.effort import scaled
from support.native_programs import BUILD, build_with_recorder, compile_cached

from rankscope.core.dump.dump_file import ID, DumpFile
from rankscope.core.inputs.reading import InputFile

HERE = Path(__file__).parent
WRITERS = 3


def check_whole(records):
    for at in range(6):
        assert (records[f"e{at}"] == records["count"] * np.uint64(at + 2) + records["thread"]).all()
    assert (np.diff(records[ID].astype(np.int64)) > 0).all()


def test_every_committed_record_survives_sigkill_and_none_is_torn(tmp_path):
    writer = build_with_recorder(HERE / "endless_writer.cpp", BUILD / "endless_writer", "-O1")
    chooser = random.Random(0)
    wrapped = interrupted = 0
    for kills in range(2000):
        # On a busy machine it takes more kills to hit the cases that matter.
        if kills >= scaled(50, 200) and wrapped and interrupted:
            break
        path = tmp_path / "dump"
        with subprocess.Popen([writer, path], stdout=subprocess.PIPE) as process:
            process.stdout.readline()
            # Reading the live dump both passes a random time and tests that it can be done.
            for _ in range(chooser.choice([0, 1, 2, 5])):
                check_whole(DumpFile(InputFile(path, "dump")).records("test"))
            process.kill()
        dump = DumpFile(InputFile(path, "dump"))
        records, section = dump.records("test"), dump.sections["test"]
        check_whole(records)
        oldest = section.head - section.capacity
        for thread, promise in enumerate(dump.records("promises")):
            counts = records["count"][records["thread"] == thread].astype(np.int64)
            assert (np.diff(counts) == 1).all(), "a committed record is missing"
            if promise["last_id"] > max(oldest, 0):
                assert promise["last_id"] in records[ID] and counts[-1] >= promise["last_count"]
        # Each writer can be in the middle of one record; all else that is missing was counted.
        assert len(records) >= min(section.head, section.capacity) - WRITERS - section.lost
        wrapped += oldest > 0
        interrupted += dump.torn["test"] > 0
        path.unlink()
    assert wrapped and interrupted, "the kills never hit the cases that matter"


@pytest.mark.full
def test_the_recorder_has_no_data_race(tmp_path):
    flags = ("-O1", "-g", "-fsanitize=thread", "-w")
    program = build_with_recorder(HERE / "ring_stress.cpp", BUILD / "ring_stress", *flags)
    # ThreadSanitizer cannot lay out its memory under the address randomisation of newer kernels.
    command = ["setarch", platform.machine(), "-R", program, tmp_path / "dump"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr, done.stdout) == (0, "", "120000\n")


def test_our_mirror_of_torch_matches_its_headers():
    headers = Path(importlib.util.find_spec("torch").origin).with_name("include")
    flags = ["-std=c++20", "-fsyntax-only", "-fno-access-control", "-w", f"-I{headers}"]
    compile_cached(BUILD / "torch_abi_check", [HERE / "torch_abi_check.cpp"], *flags)
