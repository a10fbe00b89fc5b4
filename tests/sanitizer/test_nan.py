import pytest
from support.torch_release import needs_fsdp2
from support.value_cases import Cases


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    return Cases(tmp_path_factory.mktemp("nan"), "nan_cases.py", "nan")


@pytest.mark.parametrize(
    ("case", "culprit", "victims", "step", "words"),
    [
        ("backward", 1, (0, 2), 3, "SqrtBackward0, in module Sequential.1"),
        ("on_a_device", 1, (0,), 3, "SqrtBackward0, in module Sequential.1"),
        ("overflow", 0, (1,), 2, "infinity in exp"),
        ("recomputed", 0, (1,), 2, "NaN in div"),
        ("masked_row", 1, (), 4, "mask into NaN in softmax"),
        ("bad_data", 1, (0,), 2, "already held NaN to linear, in module Linear"),
        pytest.param("sharded", 1, (0,), 3, "NaN in sqrt", marks=needs_fsdp2),
        ("as_a_number", 1, (), 3, "NaN in div"),
        ("in_a_pickle", 1, (), 3, "NaN in div"),
        ("scaled_pole", 0, (), 0, "infinity in log"),
        ("pipeline", 0, (2,), 3, "NaN in div"),
        ("by_hand", 1, (0,), 0, "PowBackward0"),
        ("in_optimizer", 0, (), 0, "_foreach_addcdiv_"),
        ("metric", 0, (), 0, "NaN in div"),
        ("scaled_and_faulty", 1, (), None, "NaN in acos"),
        ("also_drifts", 1, (), 2, "NaN in log_"),
        ("rare_dtype", 0, (), 0, "NaN in to"),
        ("warm_up", 0, (), 0, "infinity in log"),
        ("odd_tensors", 0, (), 0, "NaN in sqrt_"),
    ],
)
def test_the_first_operator_is_named(cases, case, culprit, victims, step, words):
    (finding,) = cases.findings(case)
    assert (finding.kind, finding.culprits, finding.victims) == ("nan", (culprit,), victims)
    assert step is None or finding.step == step
    assert words in finding.summary
    assert finding.locations[0].line == cases.line(case)


def test_the_collective_that_spread_it_is_named(cases):
    assert "spread by all_reduce" in "\n".join(cases.findings("backward")[0].evidence)
    assert "in the weights at step 3" in "\n".join(cases.findings("backward")[0].evidence)
    assert "spread by send" in "\n".join(cases.findings("pipeline")[0].evidence)


def test_a_value_that_may_be_another_ranks_convicts_nobody(cases):
    assert cases.findings("as_a_number")[0].suspects == (0,)
    assert cases.findings("in_a_pickle")[0].suspects == (0,)
    assert [one.culprits for one in cases.findings("bad_data_on_both")] == [(0, 1)]


def test_no_event_is_queried_while_a_cuda_graph_is_captured(cases):
    assert cases.result("capturing") == [False, True, 1]


def test_nothing_of_the_check_stays_in_the_devices_memory(cases):
    assert cases.result("warm_up") == 1


def test_8_bit_floats_are_read_exactly_and_without_a_wider_copy(cases):
    assert cases.result("narrow_floats") == [[], 3]


def test_a_dtype_that_cannot_be_read_is_a_gap(cases):
    (gap,) = cases.findings("unknown_dtype", "gap")
    assert "cannot read tensors of torch.float8_e4m3fnuz" in gap.summary


def test_the_mask_is_named_beside_the_softmax(cases):
    assert cases.findings("masked_row")[0].locations[1].line == cases.line("mask")


def test_a_compiled_graph_is_checked_and_not_broken(cases):
    (finding,) = cases.findings("compiled")
    assert (finding.culprits, finding.step) == ((1,), 3)


def test_the_way_of_a_device_asks_for_no_single_value(cases):
    assert cases.result("on_a_device") == cases.result("backward") > 0


def test_overflows_that_a_scaler_skips_are_no_fault(cases):
    assert cases.result("scaled") < 2.0**20
    assert cases.findings("scaled", "nan") == []


def test_masks_buffers_and_handled_values_are_no_fault(cases):
    assert cases.findings("harmless") == []
    hints = [one for one in cases.findings("harmless", "hint") if "NaN" in one.summary]
    assert [one.locations[0].line for one in hints] == [cases.line("harmless")]


def test_no_bit_changes_and_no_tensor_is_kept(cases):
    assert cases.findings("results_with") == []
    assert cases.result("results_with") == cases.result("results_without")
    assert cases.result("results_with")[2] == 0
