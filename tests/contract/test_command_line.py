"""Options are only ever added. Whoever adds one lists it here, and thereby promises to keep it."""

import subprocess
import sys

import pytest
from support.command_line import command_parsers, rankscope_cli
from support.manual import table_rows
from support.samples import ROOT

import rankscope
from rankscope.completion import SHELLS

ARGUMENTS = {
    "analyze": "PATH --attempt --json",
    "demo": "-o --output",
    "diff": "BEFORE AFTER --attempts --values --threshold --json --top",
    "doctor": "-o --output",
    "export": "PATH --attempt -o --output --ranks --steps",
    "kernels": "DIR --steps --ranks --wait",
    "pack": "PATH -o --output",
    "run": "-o --output --detail --sanitize --disable --hang-after --abort-on-hang --on-hang "
    "--on-finding --metrics --keep -- COMMAND...",
    "stacks": "PID",
    "summary": "PATH --attempt --json --rank --steps --top",
    "tui": "PATH --attempt",
}
RUN_OPTIONS = [one for one in command_parsers()["run"]._actions[1:] if one.option_strings]
TWO_VALUES = {
    "detail": ("always", "off"),
    "sanitize": ("nan", "all"),
    "disable": ("stacks", "steps"),
}


def test_every_command_has_the_arguments_that_it_had():
    def arguments(parser):
        but_help = parser._actions[1:]
        return " ".join(name for one in but_help for name in one.option_strings or [one.metavar])

    assert {name: arguments(parser) for name, parser in command_parsers().items()} == ARGUMENTS


@pytest.fixture
def run_with(monkeypatch):
    """What `run` would start the job with."""
    asked = []
    monkeypatch.setattr("rankscope.commands.run.supervise", lambda *how: asked.append(how) or 0)

    def run_with(*options, **variables):
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            reply = rankscope_cli("run", *options, "--", "true")
        return asked.pop() if reply.status == 0 else reply

    return run_with


@pytest.mark.parametrize("option", RUN_OPTIONS, ids=lambda option: option.dest)
def test_every_option_of_run_has_a_documented_variable(option, run_with):
    flag, variable = option.option_strings[-1], f"RANKSCOPE_{option.dest.upper()}"
    value, other = TWO_VALUES.get(option.dest, ("1", "0" if option.nargs == 0 else "2"))
    words = [flag] if option.nargs == 0 else [flag, value]
    assert run_with(**{variable: value}) == run_with(*words) != run_with()
    assert run_with(*words, **{variable: other}) == run_with(*words)
    documented = table_rows(ROOT / "docs/recording.md", "Option")
    assert any(option.option_strings[0] in row[0] and variable in row[1] for row in documented)


@pytest.mark.parametrize("word", ["", "0", "false", "No", "OFF"])
def test_a_no_in_any_spelling_aborts_nothing(word, run_with):
    assert run_with(RANKSCOPE_ABORT_ON_HANG=word) == run_with()


@pytest.mark.parametrize("name", ["ABORT_ON_HANG", "KEEP", "HANG_AFTER", "DETAIL", "SANITIZE"])
def test_a_bad_variable_is_refused_with_its_value(name, run_with):
    reply = run_with(**{f"RANKSCOPE_{name}": "never"})
    assert reply.status == 2 and "'never'" in reply.stderr


def test_the_version_comes_without_heavy_imports():
    command = [sys.executable, "-X", "importtime", "-m", "rankscope", "--version"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout == f"rankscope {rankscope.__version__}\n"
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "argparse" in imported and not imported & {"numpy", "rich", "shtab", "textual"}


@pytest.mark.parametrize("shell", SHELLS)
def test_each_shell_gets_a_script(shell):
    assert "abort-on-hang" in rankscope_cli("--completion", shell).stdout


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("ana", "analyze"), ("run --ab", "--abort-on-hang"), ("run --detail al", "always"),
     ("analyze du", "dumps"), ("analyze x du", "dumps"), ("run -o du", "dumps")],
)  # fmt: skip
def test_bash_completes(typed, offered, tmp_path):
    (tmp_path / "dumps").mkdir()
    press_tab = f"""
        COMP_WORDS=(rankscope {typed}); COMP_CWORD={len(typed.split())}
        $(complete -p rankscope | sed 's/.*-F //'); echo "${{COMPREPLY[@]}}"
    """
    script = rankscope_cli("--completion", "bash").stdout + press_tab
    done = subprocess.run(["bash", "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.strip() == offered, done.stderr
