import pytest
from support.torch_release import needs_fsdp2
from support.value_cases import Cases

import rankscope


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    return Cases(tmp_path_factory.mktemp("drift"), "drift_cases.py", "drift")


@pytest.mark.parametrize(
    ("case", "culprit", "step", "words"),
    [
        ("tie", 1, 5, "Sequential.2.weight"),
        ("rebound", 0, 3, "Sequential.0.bias"),
        ("clipped_gradient", 1, 4, "on its gradient"),
        ("in_closure", 0, 4, "on its gradient"),
        ("skipped_step", 1, 5, "rank 1 took 1 optimizer step and rank 0 2"),
        ("left_out", 1, 5, "only rank 0"),
        ("learning_rate", 1, 4, "was 0.05 on rank 1 and 0.1 on rank 0"),
        ("optimizer_state", 0, 4, "load_state_dict in its optimizer"),
        ("same_line", 1, 4, "all replicas  add_ on it"),
        ("scheduler", 0, 4, "scheduler"),
        ("other_seed", 2, 0, "already differed"),
        ("loaded_on_one_rank", 0, 0, "copy_"),
        ("buffer", 1, 4, "Sequential.scale"),
        ("by_hand", 1, 5, "zero_"),
        pytest.param(
            "hybrid", 3, 4, "on rank 3 differs from its replicas on rank 1", marks=needs_fsdp2
        ),
        ("long_ago", 1, 101, "Linear.bias"),
    ],
)
def test_the_odd_rank_and_its_line_are_named(cases, case, culprit, step, words):
    (finding,) = cases.findings(case)
    assert (finding.kind, finding.culprits, finding.step) == ("drift", (culprit,), step)
    assert words in "\n".join([finding.summary, *finding.evidence])
    assert finding.locations[0].line == cases.line(case)


@pytest.mark.parametrize(
    ("case", "step", "words"),
    [("unsynchronised", 1, "DDP does not synchronise"), ("codebook", 5, "was kept equal")],
)
def test_all_replicas_are_convicted_of_a_fault_that_they_share(cases, case, step, words):
    (finding,) = cases.findings(case)
    assert (finding.culprits, finding.suspects, finding.step) == ((0, 1), (), step)
    assert words in finding.summary
    assert finding.locations[0].line == cases.line(case)


def test_nobody_is_convicted_when_all_replicas_part_for_no_known_reason(cases):
    (finding,) = cases.findings("noisy_gradients")
    assert (finding.culprits, finding.suspects, finding.step) == ((), (0, 1), 1)
    assert "gradients differed" in "\n".join(finding.evidence)


def test_ranks_without_a_dump_could_overturn_a_vote(cases):
    def verdict_from(*seen):
        files = [path for rank in seen for path in cases.folder.glob(f"two_of_five/*/*rank{rank}*")]
        findings = rankscope.analyze(rankscope.load(*files))
        (drift,) = [finding for finding in findings if finding.kind == "drift"]
        return drift.culprits, drift.suspects

    assert verdict_from(0, 1, 2, 3, 4) == ((3, 4), ())
    assert verdict_from(0, 3, 4) == ((), (0,))
    assert verdict_from(0, 3) == ((), (0, 3))


@pytest.mark.parametrize(
    "case",
    [
        "statistics",
        "shards",
        "local_sgd",
        "zero",
        "experts",
        "idle_expert",
        "scripted",
        "uneven_inputs",
    ],
)
def test_what_differs_on_purpose_is_no_drift(cases, case):
    cases.assert_healthy(case)


def test_a_sum_on_a_device_depends_on_the_values_and_not_on_their_layout(cases):
    assert cases.result("sums_on_a_device") == [[True, False, False, False]] * 5
