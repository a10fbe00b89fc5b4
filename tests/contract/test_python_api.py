"""The names and signatures that docs/api.md promises."""

import dataclasses
import inspect

import pytest

import rankscope
from rankscope import autostart
from rankscope.core.model.finding import SEVERITIES, Finding
from rankscope.recording import Recording

SIGNATURES = {
    "analyze": "(run)",
    "export": "(run, path, *, ranks=None, steps=None)",
    "load": "(*paths, attempt=None)",
    "profile": "(output=None, *, detail=None, sanitize=(), hang_after=None)",
    "span": "(name)",
    "summary": "(run)",
}


def without_types(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([one.replace(annotation=one.empty) for one in parameters]))


def test_the_functions():
    found = {name: without_types(getattr(rankscope, name)) for name in rankscope.__all__}
    assert found == SIGNATURES


def test_a_recording_has_one_method():
    assert [name for name in vars(Recording) if name[0] != "_"] == ["step"]
    assert without_types(Recording.step) == "(self, number=None)"


def test_the_hook_that_ray_is_given_by_name():
    assert without_types(autostart.arm) == "()"


def test_a_findings_attributes_and_kinds():
    names = {field.name for field in dataclasses.fields(Finding) if field.name[0] != "_"}
    assert " ".join(sorted(names)) == (
        "advice culprits evidence kind locations machines step summary suspects victims"
    )
    assert {severity: " ".join(sorted(kinds)) for severity, kinds in SEVERITIES.items()} == {
        "error": "crash deadlock drift hang mismatch nan race stall",
        "warning": "leak resource_leak straggler",
        "info": "gap hint pause",
    }


@pytest.mark.parametrize("bad", [{"detail": "all"}, {"sanitize": "nans"}, {"hang_after": 0}])
def test_a_bad_argument_is_a_value_error(bad):
    with pytest.raises(ValueError):
        rankscope.profile(**bad)
