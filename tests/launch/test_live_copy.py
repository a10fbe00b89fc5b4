"""A mirror gets only what has changed, and is usable after every single write."""

import os
import shutil

import psutil
import pytest
from support.jobs import record_ranks

import rankscope
from rankscope.core.dump.dump_file import ID
from rankscope.core.dump.observations import add_observation
from rankscope.core.dump.recorded_process import RecordedProcess
from rankscope.core.dump.snapshots import write_snapshot
from rankscope.core.model.ending_notes import Ended
from rankscope.watch.live_copy import LiveCopy
from rankscope_flight_recorder.verdict import failures

# Each rank keeps its dump as it was at three moments. The ring of collectives holds 1,024.
JOB = """
import glob, os, shutil, time, torch, torch.distributed as dist, rankscope

def main(rank, world_size):
    def keep(moment):
        time.sleep(0.25)  # for a heartbeat
        (dump,) = glob.glob(f"dumps/*-{os.getpid()}-*.rsdump")
        shutil.copy(dump, f"{moment}{rank}.rsdump")
        open(f"{moment}{rank}.done", "w").close()

    with rankscope.profile("dumps") as recording:
        for step in range(1100):
            dist.all_reduce(torch.ones(1))
            recording.step()
        work = dist.all_reduce(torch.ones(1), async_op=True) if rank else None
        keep("early")
        while not os.path.exists("early1.done"):
            time.sleep(0.01)
        (work or dist.all_reduce(torch.ones(1), async_op=True)).wait()
        keep("soon")
        for step in range(150):
            dist.broadcast(torch.ones(step + 1), 0)
            recording.step()
        keep("late")
"""


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("moments")
    job = record_ranks(folder, JOB, env={"RANKSCOPE_DUMP_MIB": "2", "RANKSCOPE_MIRROR": "0"})
    assert job.status == 0, job.stderr
    return folder


class Mirrored:
    """Rank 1's dump and its copy, which lies beside rank 0's last one."""

    def __init__(self, recorded, folder):
        self._recorded = recorded
        self.source, self.target = folder / "source", folder / "shared/1.rsdump"
        self.target.parent.mkdir()
        shutil.copy(recorded / "late0.rsdump", self.target.parent)
        self.copy = LiveCopy(self.target)
        for _ in range(2):
            self.go_to("early")

    def go_to(self, moment, **how):
        """Returns the bytes that the update wrote."""
        shutil.copy(self._recorded / f"{moment}1.rsdump", self.source)
        return self.update(**how)

    def update(self, **how):
        before = psutil.Process().io_counters().write_chars
        self.copy.update(self.source, **how)
        return psutil.Process().io_counters().write_chars - before

    def is_current(self):
        fresh = self.source.with_name("fresh")
        write_snapshot(self.source, fresh, is_live=True)
        return content_of(self.target) == content_of(fresh)


@pytest.fixture
def mirrored(recorded, tmp_path):
    return Mirrored(recorded, tmp_path)


def content_of(path):
    dump = RecordedProcess.at(path).dump
    rings = {name: dump.records(name).tolist() for name in dump.sections}
    rings["observations"] = [note["kind"] for note in dump.notes("observations")]
    return dump.header, rings, dump.texts("calls"), dump.current_bytes("strings")


def test_little_is_written_beyond_what_is_new(mirrored):
    assert mirrored.update() <= 512
    assert mirrored.go_to("soon") < 8 << 10 and mirrored.is_current()
    assert 30 << 10 < mirrored.go_to("late") < 100 << 10 and mirrored.is_current()


def test_a_collective_that_ends_after_it_was_copied_is_copied_again(mirrored):
    def last_end():
        return RecordedProcess.at(mirrored.target).dump.records("collectives")[["seq", "end"]][-1]

    seq, end = last_end()
    mirrored.go_to("soon")
    assert end == 0 and last_end()["seq"] == seq and last_end()["end"] > 0


def test_a_heartbeat_is_not_copied_without_its_collectives(mirrored):
    mirrored.go_to("late", status_only=True)
    assert mirrored.is_current()


def test_the_copy_says_that_it_is_one_after_each_observation(mirrored):
    for _ in range(2):
        add_observation(mirrored.source, Ended())
        mirrored.update()
        assert mirrored.is_current()
    assert content_of(mirrored.target)[1]["observations"][-3:] == ["ended", "ended", "copied"]


@pytest.mark.parametrize("mishap", ["deleted", "cut short", "replaced"])
def test_a_copy_that_another_hand_has_changed_is_repaired(mirrored, recorded, mishap):
    if mishap == "deleted":
        mirrored.target.unlink()
    elif mishap == "cut short":
        os.truncate(mirrored.target, 100_000)
    else:
        write_snapshot(recorded / "late1.rsdump", mirrored.target, is_live=True)
    mirrored.update()
    assert mirrored.is_current()


def test_a_host_may_die_after_any_write(mirrored, recorded, monkeypatch):
    def calls_in(path):
        rows = RecordedProcess.at(path).dump.records("collectives")
        return set(rows[[ID, "issued", "seq", "call", "stack", "op"]].tolist())

    early = RecordedProcess.at(mirrored.target).dump.header
    real_calls = calls_in(recorded / "early1.rsdump") | calls_in(recorded / "late1.rsdump")
    real_write, states = os.pwrite, []

    def write_one_page(descriptor, data, offset):
        written = real_write(descriptor, data[: 4096 - offset % 4096], offset)
        states.append(mirrored.target.read_bytes())
        return written

    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", write_one_page)
        mirrored.go_to("late")
    assert len(states) > 20 and mirrored.is_current()
    for state in states[:-1]:
        mirrored.target.write_bytes(state)
        assert RecordedProcess.at(mirrored.target).dump.header == early
        calls = calls_in(mirrored.target)
        assert len(calls) > 800 and calls <= real_calls
        run = rankscope.load(mirrored.target.parent)
        rows = run.ranks[1].collectives
        assert rows["stack"].all() and rows["call"].all()
        assert not failures.analyze(run)


def test_an_update_that_a_full_disk_cut_off_is_made_good(mirrored, monkeypatch):
    def fail(_):
        raise OSError("no space")

    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(os, "fdatasync", fail)
        mirrored.go_to("late")
    mirrored.update(status_only=True)
    assert mirrored.is_current()
