"""Keys are only ever added. Whoever adds one lists it in json_keys.txt."""

import dataclasses
import typing
from pathlib import Path

from support.command_line import rankscope_cli

from rankscope_profiler.diff.comparison import Comparison
from rankscope_profiler.summary.overview import Summary

DUMPS = Path(__file__).with_name("dumps")


def pinned(command):
    """Each line holds the path of an object, and its keys."""
    lines = Path(__file__).with_name("json_keys.txt").read_text().splitlines()
    paths = {f"{path}.{key}" for path, *keys in map(str.split, lines) for key in keys}
    return {path for path in paths if path.startswith(f"{command}.")}


def printed(value, path):
    if isinstance(value, list):
        return {key for item in value for key in printed(item, path)}
    members = value.items() if isinstance(value, dict) else ()
    return {
        key for name, one in members for key in (f"{path}.{name}", *printed(one, f"{path}.{name}"))
    }


def declared(kind, path):
    """No one input fills every section, so the types say which keys there can be."""
    if not dataclasses.is_dataclass(kind):
        return {key for part in typing.get_args(kind) for key in declared(part, path)}
    fields = [(name, one) for name, one in typing.get_type_hints(kind).items() if name[0] != "_"]
    return {
        key for name, one in fields for key in (f"{path}.{name}", *declared(one, f"{path}.{name}"))
    }


def keys_of(command, *inputs):
    report = rankscope_cli(command, *inputs, "--json").json()
    assert report["schema"] == 1
    return printed(report, command)


def test_analyze():
    assert keys_of("analyze", DUMPS / "stall") == pinned("analyze")


def test_summary():
    seen = keys_of("summary", DUMPS / "stall") | keys_of("summary", DUMPS / "gpu_kernels")
    assert seen | declared(Summary, "summary") == pinned("summary")
    assert "summary.ranks.gpu.overlap_ns" in seen


def test_diff():
    seen = keys_of("diff", DUMPS / "stall", DUMPS / "stall")
    assert seen | declared(Comparison, "diff") == pinned("diff")
    assert "diff.time.after_ns" in seen
