"""Ordinary uses of Python and torch give the same output, status and signal when recorded."""

import re

import pytest
from support.jobs import record_ranks
from support.ordinary_uses import PYTHON, PYTHON_PRELUDE, TORCH, TORCH_IMPORTS, TORCH_PRELUDE
from support.scenes import play

_PRELOADED = "import asyncio, concurrent.futures, multiprocessing.pool"


def both_ways(folder, prelude, uses, imports):
    scripts = {name: prelude + source for name, source in uses.items()}
    return [
        play(folder / how, scripts, recorded=how == "recorded", imports=imports)
        for how in ("plain", "recorded")
    ]


@pytest.fixture(scope="module")
def python_uses(tmp_path_factory):
    return both_ways(tmp_path_factory.mktemp("python"), PYTHON_PRELUDE, PYTHON, _PRELOADED)


@pytest.fixture(scope="module")
def torch_uses(tmp_path_factory):
    return both_ways(tmp_path_factory.mktemp("torch"), TORCH_PRELUDE, TORCH, TORCH_IMPORTS)


def seen(job):
    """Less the folder, addresses, and the time and pid in the C++ log's lines."""
    text = f"{job.stdout}\n{job.stderr}".replace(str(job.script.parent.parent), "")
    return job.status, re.sub(r"0x[0-9a-f]+|\d+ [\d:.]{8,} +[\d:]*", "", text).splitlines()


def assert_alike(uses, name):
    plain, recorded = (jobs[name] for jobs in uses)
    assert seen(recorded) == seen(plain)
    assert list(recorded.dumps.glob("*.rsdump")) and not plain.dumps.exists()
    assert not re.search("NameError|ImportError|IndentationError", plain.stderr), plain.stderr


def test_there_are_enough_uses():
    assert len(PYTHON) + len(TORCH) >= 50


@pytest.mark.parametrize("name", PYTHON)
def test_python_behaves_alike(python_uses, name):
    assert_alike(python_uses, name)


@pytest.mark.parametrize("name", TORCH)
def test_torch_behaves_alike(torch_uses, name):
    assert_alike(torch_uses, name)


def test_a_wait_at_the_store_holds_up_no_collective_on_any_rank(tmp_path):
    source = """
    import datetime, threading, torch, torch.distributed as dist
    INITIALISE = False

    def main(rank, world_size):
        ports = dist.FileStore("ports", world_size)
        if rank == 0:
            server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
            ports.set("port", str(server.port))
        store, other = (dist.TCPStore("127.0.0.1", int(ports.get("port"))) for _ in range(2))
        dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size)
        dist.barrier()
        waiter = threading.Thread(target=store.wait, args=[["released"], datetime.timedelta(0, 60)])
        waiter.start()
        for _ in range(200):
            dist.all_reduce(torch.ones(1))
        assert waiter.is_alive()
        dist.barrier()
        other.set("released", "")
        waiter.join()
        dist.barrier()
    """
    job = record_ranks(tmp_path, source)
    assert job.status == 0, job.stderr
