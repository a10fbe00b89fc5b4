"""Real jobs, healthy and hung, give the same in Perfetto as in their dumps."""

from support.command_line import rankscope_cli
from support.jobs import record_ranks
from support.short_training import short_training
from support.trace_processor import FORMATS, assert_same_as_run, query


def exports(job, folder):
    run = job.load()
    for suffix in FORMATS:
        path = folder / f"trace.{suffix}"
        assert rankscope_cli("export", job.dumps, "-o", path).status == 0
        assert_same_as_run(path, run)
        yield path


def test_a_healthy_job(tmp_path):
    job = record_ranks(tmp_path, short_training())
    assert job.status == 0, job.stderr
    for path in exports(job, tmp_path):
        counts, sends = query(
            path,
            """select name, count(*) from drawn where dur = -1
               or name in ('forward', 'aten::addmm', 'step 3', 'barrier') group by 1""",
            """select a.rank, b.rank as peer from flow join drawn a on a.id = slice_out
               join drawn b on b.id = slice_in where a.name in ('send', 'recv')""",
        )
        assert dict(counts) == {"forward": 8, "aten::addmm": 8, "step 3": 2, "barrier": 2}
        assert [sorted(ends) for ends in sends] == [[0, 1]] * 4


def test_a_hung_job(tmp_path):
    options = ("--hang-after", "3", "--abort-on-hang")
    job = record_ranks(tmp_path, short_training(then="while rank == 1: time.sleep(1)"), *options)
    assert job.status == 124, job.stderr
    assert rankscope_cli("summary", job.dumps).stdout.startswith("STALL")
    for path in exports(job, tmp_path):
        unended, findings, asleep, endings = query(
            path,
            "select rank, name from drawn where dur = -1 and category = 'collective'",
            "select rank from drawn where name glob 'stall: Rank 1*' and dur > 2e9 order by 1",
            "select name from drawn where category = 'sample' and rank = 1 and dur > 2e9",
            "select name from drawn where category = 'process' and rank >= 0",
        )
        assert endings == [("stopped by --abort-on-hang",)] * 2
        assert unended == [(0, "barrier")]
        assert findings == [(-1,), (1,)]
        assert (f"job.py:{job.line('time.sleep')} in main",) in asleep
