"""What the reader shows of a rank that was aborted, or that trains on a thread of its own."""

import pytest
from support.synthetic_dumps import SECOND, SyntheticDump

import rankscope
from rankscope.core.model.collectives import Op, State


def test_a_collective_that_only_our_abort_set_off_does_not_clear_the_stalled_rank(tmp_path):
    for rank, issued in enumerate([2 * SECOND, 31 * SECOND]):
        dump = SyntheticDump(rank, 2, last_seen=32 * SECOND)
        group, call = dump.group("0", range(2)), dump.call("float32", (4,))
        stack = dump.stack(("/srv/train.py", 10 + rank, "main"))
        where = (group, call, stack, 0, dump.pid, -1, 0, Op.ALL_REDUCE)
        dump.collectives = [
            (SECOND, SECOND, SECOND + 1, 1, *where, State.DONE, 0),
            (issued, issued, 0, 2, *where, State.STARTED, 0),
        ]
        dump.issued[group], dump.main_stack = 2, (stack, 2 * SECOND)
        dump.note("aborted", 30 * SECOND, by_watcher=True)
        dump.write(tmp_path / str(rank))
    stall = rankscope.analyze(rankscope.load(tmp_path))[0]
    assert (stall.kind, stall.culprits) == ("stall", (1,))


@pytest.mark.parametrize(("named", "main"), [(None, 1000), (77, 77), (12345, 1000)])
def test_the_thread_that_trains_is_the_main_one_while_it_lives(named, main, tmp_path):
    dump = SyntheticDump(0, 1, identity={"main_thread": named})
    serving = dump.stack(("/opt/site-packages/ray/worker.py", 1, "main_loop"))
    training = dump.stack(("/srv/train.py", 10, "train"))
    dump.note("aborted", SECOND, by_watcher=True, threads=[[1000, serving, 1], [77, training, 1]])
    assert rankscope.load(dump.write(tmp_path / "dump")).ranks[0].main_thread.id == main
