"""The names and signatures that docs/api.md promises."""

import collections
import dataclasses
import inspect

import pytest

import rankscope
from rankscope import autostart
from rankscope.core.model.finding import Finding, Kind
from rankscope.recording import Recording

SIGNATURES = {
    "analyze": "(run)",
    "diff": "(before, after, *, threshold=None)",
    "export": "(run, path, *, ranks=None, steps=None)",
    "load": "(*paths, attempt=None)",
    "profile": "(output=None, *, detail=None, sanitize=(), hang_after=None)",
    "span": "(name)",
    "summary": "(run, *, steps=None)",
}


def without_types(function):
    parameters = inspect.signature(function).parameters.values()
    untyped = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
    return str(inspect.Signature(untyped))


def test_the_functions():
    signatures = {name: without_types(getattr(rankscope, name)) for name in rankscope.__all__}
    assert signatures == SIGNATURES


def test_a_recording_has_one_method():
    assert [name for name in vars(Recording) if name[0] != "_"] == ["step"]
    assert without_types(Recording.step) == "(self, number=None)"


def test_the_hook_that_ray_is_given_by_name():
    assert without_types(autostart.arm) == "()"


def test_a_findings_attributes_and_kinds():
    names = {field.name for field in dataclasses.fields(Finding) if field.name[0] != "_"}
    assert " ".join(sorted(names)) == (
        "advice cause culprits evidence kind locations machines step summary suspects victims"
    )
    kinds = collections.defaultdict(list)
    for kind in sorted(Kind):
        kinds[Finding(kind, "").severity].append(kind)
    assert {severity: " ".join(names) for severity, names in kinds.items()} == {
        "error": "crash deadlock divergence drift hang mismatch nan race stall",
        "warning": "leak resource_leak spike straggler training_bug",
        "info": "gap hint pause",
    }


@pytest.mark.parametrize("bad", [{"detail": "all"}, {"sanitize": "nans"}, {"hang_after": 0}])
def test_a_bad_argument_is_a_value_error(bad):
    with pytest.raises(ValueError):
        rankscope.profile(**bad)
