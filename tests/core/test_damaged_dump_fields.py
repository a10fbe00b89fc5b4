"""A dump's fields are checked before they index anything."""

import random

from support import dump_damage
from support.effort import scaled
from support.simulation import Simulation
from support.synthetic_dumps import SyntheticDump

import rankscope
from rankscope.core.model.tables import SpanKind


def test_a_stack_that_is_no_number_is_unknown(tmp_path):
    dump = SyntheticDump(0, 1)
    dump.note("exception", dump.last_seen, type="Oops", message="", stack=[])
    ending = rankscope.load(dump.write(tmp_path / "dump")).ranks[0].ending
    assert (ending.error_type, ending.stack) == ("Oops", ())


def test_a_thread_whose_id_is_infinite_is_left_out(tmp_path):
    dump = SyntheticDump(0, 1)
    dump.note("thread_names", dump.last_seen, names=[[float("inf"), "odd"]])
    dump.note("stacks", dump.last_seen, threads=[{"id": float("inf")}], by_watcher=True)
    assert "odd" not in rankscope.load(dump.write(tmp_path / "dump")).ranks[0].thread_names.values()


def test_a_setup_note_of_the_wrong_types_is_analyzed(tmp_path):
    dump = SyntheticDump(0, 2)
    dump.note("setup", dump.last_seen, function=[], number={}, members=[[], 1])
    findings = rankscope.analyze(rankscope.load(dump.write(tmp_path / "dump")))
    assert findings and not any(finding.culprits for finding in findings)


def test_spans_of_an_unknown_kind_or_with_a_mistyped_name_are_plain(tmp_path):
    path = SyntheticDump(0, 1, steps=[(1, 5, 9999, 61)]).write(tmp_path / "dump")
    data = path.read_bytes().replace(b"steps\0", b"spans\0")
    path.write_bytes(data.replace(b"step:i4,detailed:u4", b"name:i4,kind:u4\0\0\0\0"))
    assert rankscope.load(path).ranks[0].spans[["name", "kind"]].tolist() == [(0, SpanKind.USER)]


def test_no_damage_gives_a_traceback_in_any_command(tmp_path):
    job = Simulation(data=2, steps=4).write(tmp_path / "job")
    originals = [path.read_bytes() for path in sorted(job.iterdir())]
    (folder := tmp_path / "damaged").mkdir()
    read = 0
    seeds = range(scaled(20, 200))
    for seed in seeds:
        dump_damage.write_damaged_dumps(folder, originals, random.Random(seed))
        read += dump_damage.use_every_command(folder)
    assert read > 0.75 * len(seeds)
