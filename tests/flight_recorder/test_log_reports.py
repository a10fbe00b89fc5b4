"""Findings for the reports in a log that end no process."""

import pytest
from support.job_logs import LEAK, LIBRARY, prefixed, py_spy

import rankscope


@pytest.fixture
def findings(tmp_path):
    def findings(text):
        (tmp_path / "job.log").write_text(text)
        return [one for one in rankscope.analyze(rankscope.load(tmp_path)) if one.kind != "gap"]

    return findings


def test_the_same_leak_on_all_ranks_is_one_finding(findings):
    leak = LEAK.format(place="/srv/ext/table.c:27")
    (finding,) = findings(prefixed("0: ", leak) + prefixed("1: ", leak))
    assert (finding.kind, finding.culprits) == ("leak", ())
    assert finding.summary == (
        "LeakSanitizer found 2.00 KiB never freed on ranks 0-1, "
        "allocated at table.c:27 in make_table"
    )
    assert (finding.locations[0].ranks, finding.locations[0].line) == ((0, 1), 27)


def test_leaks_inside_torch_are_only_a_hint(findings):
    (finding,) = findings(LEAK.format(place=f"({LIBRARY}/lib/libtorch_cpu.so+0x11)"))
    assert finding.severity == "info"


def test_resource_warnings_fold_and_name_the_line_that_opened(findings):
    warning = (
        "/srv/train.py:77: ResourceWarning: unclosed file <_io.TextIOWrapper name='m.csv'>\n"
        "  log = None\nObject allocated at (most recent call last):\n"
        '  File "/srv/train.py", lineno 90\n    main()\n  File "/srv/train.py", lineno 12\n'
    )
    (finding,) = findings(warning * 2000)
    assert (finding.kind, finding.locations[0].line) == ("resource_leak", 12)
    assert finding.evidence[0].endswith("[2,000 times]")


def test_a_race_in_a_kernel(findings):
    (finding,) = findings("========= COMPUTE-SANITIZER\n========= Error: Race reported between W\n")
    assert finding.kind == "race"


def test_stacks_with_no_ranks_are_compared_and_blame_nobody(findings):
    lines = {70: 126, 71: 118, 72: 126}
    (finding,) = findings("".join(py_spy(pid, "", f"main (t.py:{n})") for pid, n in lines.items()))
    assert (finding.kind, finding.culprits, finding.suspects) == ("hang", (), ())
    assert finding.evidence[0].startswith("process 71        t.py:118 in main")
