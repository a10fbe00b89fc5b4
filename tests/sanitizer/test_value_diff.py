import json

import pytest
from support.effort import scaled
from support.torch_release import needs_fsdp2
from support.value_cases import Cases

import rankscope
from rankscope.cli import main
from rankscope_sanitizer.hashes.analysis.comparison import compare_values


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    return Cases(tmp_path_factory.mktemp("pairs"), "pair_cases.py", "hashes")


def compared(cases, case):
    return compare_values(cases.run(case, "1"), cases.run(case, "2"))


@pytest.mark.parametrize(
    ("case", "cause", "culprits", "step", "line", "words"),
    [
        ("extra_operator", "code", (1,), 2, None, "second run calls mul in Net"),
        ("missing_operator", "code", (0,), 0, None, "first run calls tanh in Net"),
        ("other_constant", "code", (0,), 1, None, "mul in Net is called with other arguments"),
        ("other_slice", "code", (0,), 0, None, "add in Net"),
        ("clipped", "code", (0,), 0, None, "other arguments"),
        ("pipeline", "code", (0,), 1, None, "other arguments"),
        ("inference", "code", (0,), 0, None, "softmax"),
        ("seed", "rng", (0, 1), 0, None, "has another state"),
        ("draws_after_backward", "rng", (1,), 1, None, "draws random numbers in rand"),
        ("reseeded", "rng", (0,), 2, "dropout", "bernoulli_ (dropout) in Net."),
        pytest.param(
            "rows_swapped_under_fsdp", "data", (0,), 2, "forward", "Net.up", marks=needs_fsdp2
        ),
        ("weight", "state", (1,), 2, "dropout", "Net.head.weight"),
        pytest.param(
            "shard_of_a_weight", "state", (1,), 2, "model", "Net.head.weight", marks=needs_fsdp2
        ),
        ("momentum", "state", (0,), 3, "step", "optimizer's state of Net.norm.bias"),
        ("other_epsilon", "settings", (0,), 0, "step", "settings of Adam"),
    ],
)
def test_the_first_difference_is_named_with_its_cause(
    cases, case, cause, culprits, step, line, words
):
    (finding,) = compared(cases, case).findings
    assert (finding.kind, finding.cause) == ("divergence", cause)
    assert (finding.culprits, finding.step) == (culprits, step)
    assert finding.locations[0].line == cases.line(line or case)
    assert words in finding.summary


@pytest.mark.parametrize(
    ("case", "cause", "culprits", "step", "words"),
    [
        ("only_steps_data", "data", (0,), 2, "The batch differs"),
        ("only_steps_state", "state", (1,), 2, "first seen in Net.head"),
        ("only_steps_gradient", None, (1,), 3, "first seen in Net.norm"),
    ],
)
def test_training_alone_gives_the_step_and_the_module(cases, case, cause, culprits, step, words):
    (finding,) = compared(cases, case).findings
    assert (finding.cause, finding.culprits, finding.step) == (cause, culprits, step)
    assert words in finding.summary


@pytest.mark.parametrize(
    ("case", "steps"), [("logs_more", 4), ("same_result_by_other_operators", 4), ("resumed", 3)]
)
def test_what_changes_no_result_is_no_divergence(cases, case, steps):
    findings, scope = compared(cases, case)
    assert [finding for finding in findings if finding.severity != "info"] == []
    assert scope.startswith(f"{steps} steps") and f"every operator in {steps} of" in scope


def test_a_rank_that_only_receives_the_difference_is_no_culprit(cases):
    first, second = sorted(cases.folder.glob("extra_operator/dumps/*/*rank0*"))
    finding, gap = compare_values(rankscope.load(first), rankscope.load(second)).findings
    assert (finding.culprits, finding.step, finding.cause) == ((), 2, None)
    assert gap.summary.startswith("Rank 1: not compared")


def test_one_flipped_bit_is_traced_to_its_operator_rank_and_step(cases):
    planted = cases.result("flips")
    clean = rankscope.load(cases.folder / "flips/clean")
    for trial, (operator, step, rank) in enumerate(planted):
        (finding,) = compare_values(clean, rankscope.load(cases.folder / f"flips/{trial}")).findings
        assert (finding.cause, finding.culprits, finding.step) == ("operator", (rank,), step), trial
        assert finding.summary.startswith(f"The operator {operator} "), trial
    assert len(planted) == scaled(12, 100)
    assert len({operator for operator, *_ in planted}) > scaled(4, 12)


def test_the_command_tells_by_its_status(cases, capsys):
    def diff(*names):
        status = main(["diff", "--values", *(str(cases.folder / name) for name in names), "--json"])
        return status, *capsys.readouterr()

    status, output, _ = diff("weight/dumps")
    assert (status, json.loads(output)["findings"][0]["cause"]) == (1, "state")
    assert diff("logs_more/dumps")[0] == 0
    for first, second, reason in (
        ("weight", "momentum", "the first has 2 ranks and the second 1"),
        ("weight", "flips", "the second holds the values of no step"),
        ("only_steps_data", "pipeline", "they train different models"),
    ):
        status, _, error = diff(f"{first}/dumps", f"{second}/dumps")
        assert status == 2 and reason in error


def test_a_pipelines_dry_run_on_uninitialised_memory_is_no_part_of_the_training(cases):
    case = "stages_that_infer_their_shapes"
    assert cases.findings(case, "nan") == []
    assert compared(cases, case).findings == []
