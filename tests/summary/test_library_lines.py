"""Lines below a framework's entry point."""

import pytest
from support.profiles import build_run

from rankscope.core.errors import UsageError
from rankscope.core.model import tables
from rankscope.core.model.finding import Finding, Kind, locate
from rankscope.core.model.frames import Frame, line_of
from rankscope.core.ranges import parse_numbers
from rankscope.verdict import complete

FIT = Frame("/job/train.py", 9, "main")
TORCH = Frame("/env/site-packages/torch/nn/functional.py", 5, "linear")
LOOP = Frame("/env/site-packages/trainer/loop.py", 70, "fit")


def in_mlp(line):
    return (TORCH, Frame("/env/site-packages/trainer/llama.py", line, "forward"), LOOP, FIT)


def test_a_line_names_the_library_only_below_the_users_code():
    assert str(line_of(in_mlp(31))) == "train.py:9 > llama.py:31 in forward"
    assert str(line_of((TORCH, FIT))) == "train.py:9 in main"
    assert str(line_of((TORCH, FIT._replace(line=3), LOOP, FIT))) == "train.py:3 in main"
    assert str(line_of((TORCH, LOOP))) == "loop.py:70 in fit"


@pytest.mark.parametrize(
    ("line", "module"), [(31, "Net.layers.*.mlp.up"), (33, "Net.layers.*.mlp")]
)
def test_every_finding_gets_the_line_and_the_module_below_the_entry_point(line, module):
    def fill(rank):
        for layer in range(2):
            for at, name in ((31, "up"), (32, "down")):
                path = rank.run.strings.intern(f"Net.layers.{layer}.mlp.{name}")
                stack = rank.run.stacks.intern(in_mlp(at))
                rank.add(tables.OPERATORS, 0, 5, stack=stack, module=path)

    finding = Finding(Kind.STALL, "", locations=locate({0: in_mlp(line)}))
    assert complete(build_run(fill), finding).evidence == (
        f"Below train.py:9, the line is llama.py:{line} in forward, in module {module}.",
    )


def test_lists_of_numbers():
    assert parse_numbers(" 0 - 2,7 9") == [0, 1, 2, 7, 9]
    for wrong in ("", "3-1", "1,,2", "-4", "0-999999999"):
        with pytest.raises(UsageError):
            parse_numbers(wrong)
