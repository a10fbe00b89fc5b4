"""The first screen of `summary` names the line of each slowdown in the Transformers example."""

import importlib.util

import pytest
from support.command_line import rankscope_cli
from support.jobs import run_script
from support.samples import ROOT

pytestmark = [
    pytest.mark.full,
    pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="needs transformers"),
]

EXAMPLE = ROOT / "examples/slow_transformer.py"
RANKS_OF = {"loader": 1, "sync": 2, "recompile": 1, "loop": 1, "growth": 1, "lengths": 2}

JOB = f"""
import multiprocessing, os, sys
sys.path.insert(0, {str(EXAMPLE.parent)!r})
import rankscope, slow_transformer, torch.distributed as dist

def record(name, rank, world):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(world))
    with rankscope.profile(name):
        if world > 1:
            store = f"file://{{os.getcwd()}}/{{name}}.store"
            dist.init_process_group("gloo", store, rank=rank, world_size=world)
        slow_transformer.train(name if name in slow_transformer.PLANTS else None)

for name, world in {RANKS_OF | {"healthy": 1, "healthy_pair": 2}}.items():
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=record, args=(name, rank, world)) for rank in range(world)]
    [rank.start() for rank in ranks]
    [rank.join() for rank in ranks]
    assert [rank.exitcode for rank in ranks] == [0] * world
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("planted")
    job = run_script(folder, JOB, fresh=True, env={"RANKSCOPE_DISABLE": "watcher"})
    assert job.status == 0, job.stderr
    return folder


@pytest.mark.parametrize("plant", RANKS_OF)
def test_the_first_screen_names_the_line(folder, plant, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    lines = EXAMPLE.read_text().splitlines()
    (number,) = [number for number, line in enumerate(lines, 1) if line.endswith(f"# {plant}")]
    screen = rankscope_cli("summary", folder / plant).stdout.splitlines()[:24]
    assert f"At {EXAMPLE.name}:{number} " in "\n".join(screen)


@pytest.mark.parametrize("name", ["healthy", "healthy_pair"])
def test_with_no_slowdown_there_is_no_hint(folder, name):
    assert rankscope_cli("summary", folder / name, "--json").json()["hints"] == []
