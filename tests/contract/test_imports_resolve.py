"""pyright, and so an editor, follows every import from the checkout's root."""

import ast
import json
import subprocess
import sys

import pytest
from support.samples import ROOT

FOLDERS = ("rankscope", "flight_recorder", "profiler", "sanitizer", "tui")


def imported_modules():
    modules = set()
    for path in (path for folder in FOLDERS for path in (ROOT / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                modules.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                modules.add(node.module)
    return modules


@pytest.mark.full
def test_pyright_resolves_every_import():
    # All imports are absolute, so one file can stand for all. Checking each would take minutes.
    probe = ROOT / "build/every_import.py"
    probe.parent.mkdir(exist_ok=True)
    modules = [*sorted(imported_modules()), "rankscope.absent"]
    probe.write_text("".join(f"import {module}\n" for module in modules))
    command = [sys.executable, "-m", "pyright", "--outputjson", probe]
    report = json.loads(subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE).stdout)
    lines = [problem["range"]["start"]["line"] for problem in report["generalDiagnostics"]]
    assert [modules[line] for line in lines] == ["rankscope.absent"]
