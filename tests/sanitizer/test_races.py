import pytest
from support.synthetic_dumps import SyntheticDump
from support.value_cases import Cases

import rankscope


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    return Cases(tmp_path_factory.mktemp("race"), "race_cases.py", "race")


@pytest.mark.parametrize(
    ("case", "culprit", "words"),
    [
        ("offset_view", 1, "wrote to a tensor in mul_ while its all_reduce was in flight"),
        ("early_read", 0, "read a tensor in tolist or numpy while its all_gather"),
        ("send_buffer", 0, "wrote to a tensor in mul while its send"),
        ("second_collective", 1, "read a tensor in all_gather while its all_reduce"),
        ("functional_input", 1, "wrote to a tensor in zero_ while its all_gather"),
        ("never_waited", 1, "read a tensor in add_"),
        ("two_streams", 0, "read a tensor in mul that another stream may still be writing"),
        ("reuse", 0, "wrote to freed memory"),
    ],
)
def test_the_later_access_is_named(cases, case, culprit, words):
    (finding,) = cases.findings(case)
    assert (finding.kind, finding.culprits) == ("race", (culprit,))
    assert words in finding.summary
    assert finding.locations[0].line == cases.line(case)


def test_both_accesses_and_the_late_wait_are_shown(cases):
    (finding,) = cases.findings("offset_view")
    lines = [cases.line(marker) for marker in ("offset_view", "issue", "wait")]
    assert [location.line for location in finding.locations] == lines
    assert "writes bytes 32-256" in finding.evidence[0]
    assert "writes bytes 160-176" in finding.evidence[1]


def test_the_drift_that_a_race_causes_is_part_of_its_finding(cases):
    (finding,) = cases.findings("never_waited")
    assert "drifts at step 4" in finding.evidence[-1]


@pytest.mark.parametrize("case", ["correct", "ordered_streams", "queried"])
def test_ordered_and_disjoint_accesses_are_no_race(cases, case):
    assert cases.findings(case) == []


def test_torchs_built_in_classes_get_their_methods_back(cases):
    assert cases.result("queried") == ["method_descriptor"] * 2


def test_a_race_with_an_infinite_range_is_left_out(tmp_path):
    dump = SyntheticDump(0, 1)
    dump.note("race", dump.last_seen, earlier={"bytes": [0, float("inf")]})
    (gap,) = rankscope.analyze(rankscope.load(dump.write(tmp_path / "dump")))
    assert gap.summary == "Left out a race of rank 0: its record is damaged"
