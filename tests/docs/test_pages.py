"""What the README, the docs and `--help` tell a user to type or to click works."""

import json
import re
import shutil
import sys

import pytest
from support.command_line import command_parsers, rankscope_cli
from support.jobs import run_script
from support.manual import PAGES, blocks, command_lines, tokens
from support.samples import ROOT
from support.synthetic_dumps import SECOND, SyntheticDump

from rankscope import catalog
from rankscope.cli import build_parser

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
NEED_A_TERMINAL_OR_A_JOB = ("demo", "doctor", "kernels", "stacks", "tui")
SEVERAL_ATTEMPTS = ROOT / "tests/contract/dumps/faults.tar.gz"
PLACEHOLDER = re.compile(r"\[.*|[A-Z]+(\.\.\.)?|\.\.\.")

RUN_BLOCKS = """
import json, os, pathlib, torch, rankscope

for folder in sorted(pathlib.Path.cwd().glob("block*")):
    os.chdir(folder)
    model = torch.nn.Linear(4, 4)
    given = {"rankscope": rankscope, "torch": torch, "model": model, "loader": torch.ones(3, 2, 4)}
    given["optimizer"] = torch.optim.SGD(model.parameters())
    given["train"] = lambda *_: None
    exec(compile(*json.loads(pathlib.Path("source").read_text()), "exec"), given)
"""


@pytest.fixture(scope="module")
def dumps(tmp_path_factory):
    """Of a healthy job that is large enough for the ranks and steps that examples choose."""
    folder = tmp_path_factory.mktemp("dumps")
    steps = [((step + 1) * SECOND, (step + 2) * SECOND, step, 0) for step in range(120)]
    for rank in range(8):
        dump = SyntheticDump(rank, 8, step=120, steps=steps, last_seen=122 * SECOND)
        dump.exit = (122 * SECOND, 0)
        dump.write(folder / f"rank{rank}.rsdump")
    return folder


@pytest.fixture
def try_command(dumps, tmp_path_factory, monkeypatch):
    """Whatever input a command names is made to exist. `run` checks all, and starts nothing."""
    monkeypatch.setattr("rankscope.commands.run.supervise", lambda *_: 0)
    parser = build_parser(catalog.COMMANDS)

    def try_command(words):
        if words[0].startswith("--") or "--help" in words:
            assert rankscope_cli(*words).status == 0, words
            return
        own_words = words[: words.index("--")] if "--" in words else words
        if any(PLACEHOLDER.fullmatch(word) for word in own_words):
            assert_names_real_options(words)
            return
        arguments = vars(parser.parse_args(words))
        inputs = [*arguments.get("paths", ()), arguments.get("before"), arguments.get("after")]
        if words[0] in NEED_A_TERMINAL_OR_A_JOB or "-" in inputs or arguments.get("attempt"):
            return
        if arguments.get("values"):  # these dumps hold none; tests/sanitizer runs that command
            return
        monkeypatch.chdir(tmp_path_factory.mktemp("command"))
        compares_attempts = words[0] == "diff" and not arguments["after"]
        source = SEVERAL_ATTEMPTS if compares_attempts else dumps
        reply = rankscope_cli(*(source if word in inputs else word for word in words))
        assert reply.status == 0, (words, reply.stderr)

    return try_command


def assert_names_real_options(words):
    assert words[0] in command_parsers(), words
    own_words = words[1 : words.index("--")] if "--" in words else words[1:]
    named = re.findall(r"(?<![\w-])--?[a-z][\w-]*", " ".join(own_words))
    assert set(named) <= command_parsers()[words[0]]._option_string_actions.keys(), words


@each_page
def test_its_commands_work(page, try_command):
    for block in blocks(page, "", "sh", "bash", "console", "shell", "text"):
        for words in command_lines(block):
            try_command(words)


@each_page
def test_the_commands_in_its_prose_exist(page):
    for code in (token.content for token in tokens(page) if token.type == "code_inline"):
        for words in command_lines(code):
            if words[0].startswith("--"):
                assert words[0] in build_parser([])._option_string_actions
            else:
                assert_names_real_options(words)


@pytest.mark.parametrize("command", [None, *catalog.COMMANDS])
def test_help_has_examples_that_work(command, try_command):
    reply = rankscope_cli(*filter(None, [command, "--help"]))
    examples = command_lines(reply.stdout.partition("\nexamples:\n")[2])
    assert examples and all(command in (None, words[0]) for words in examples)
    for words in examples:
        try_command(words)


@pytest.mark.skipif(sys.platform != "linux", reason="they record")
def test_python_blocks_run(dumps, tmp_path):
    sources = [(block, page.name) for page in PAGES for block in blocks(page, "python")]
    assert sources
    for number, source in enumerate(sources):
        shutil.copytree(dumps, tmp_path / f"block{number}/dumps")
        (tmp_path / f"block{number}/source").write_text(json.dumps(source))
    job = run_script(tmp_path, RUN_BLOCKS, env={"RANKSCOPE_DISABLE": "watcher"})
    assert job.status == 0, job.stderr


def anchors_of(page):
    found = list(tokens(page))
    titles = [found[at + 1].content for at, one in enumerate(found) if one.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@each_page
def test_its_links_lead_somewhere(page):
    links = (token.attrs.get("href") or token.attrs.get("src") for token in tokens(page))
    for link in (link for link in links if link and "://" not in link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target), link
