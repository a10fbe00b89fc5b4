"""Two real ranks: rank 1 is careless in every way, and rank 0 does the same things with care."""

import re

import pytest
from support.jobs import record_ranks, run_script, write_script

JOB = """
import importlib, io, logging, os, pickle, shutil, socket, sys, tempfile, threading
from multiprocessing.shared_memory import SharedMemory
import torch, torch.distributed as dist

def careless(step, kept):
    os.open("job.py", os.O_RDONLY)  # each step
    if step == 2:
        kept.append(open("job.py"))  # never closed
        open("job.py").read()  # finalized file
        socket.socket().fileno()  # finalized socket
        tempfile.mkdtemp(dir=".")  # never removed
        kept.append(SharedMemory(create=True, size=64))  # never unlinked
        import outer  # imports
    if step % 20 == 0:
        threading.Thread(target=threading.Event().wait, daemon=True).start()  # never joined

def careful(step, kept):
    os.close(os.open("job.py", os.O_RDONLY))
    if step == 2:
        with open("job.py") as file, socket.socket(), tempfile.TemporaryDirectory():
            file.read()
        with tempfile.NamedTemporaryFile():
            shutil.rmtree(tempfile.mkdtemp())
        segment = SharedMemory(create=True, size=64)
        segment.close()
        segment.unlink()
        kept.append(logging.FileHandler("log.txt"))
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        class Holder:
            opener = open
        Holder().opener("job.py").close()
        assert pickle.loads(pickle.dumps(open)) is io.open and os.open in os.supports_dir_fd

KEPT = []

def main(rank, world_size):
    sys.path.insert(0, ".")
    weight = torch.nn.Parameter(torch.ones(2))
    optimizer = torch.optim.SGD([weight], lr=0.1)
    loader = torch.utils.data.DataLoader(torch.ones(1, 1 << 18).expand(50, -1), num_workers=1)
    for step, batch in enumerate(loader):  # batches
        (careless if rank else careful)(step, KEPT)
        KEPT.append(batch if rank else batch[:, :4].clone())
        batch.sum()  # which makes its pages resident
        work = dist.all_reduce(torch.ones(1), async_op=True)  # never awaited
        if rank == 0 or step != 7:
            work.wait()
        optimizer.step()
    dist.barrier()
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("resources")
    write_script(folder, "import inner\n", "outer.py")
    write_script(
        folder, "import tempfile\nROOT = tempfile.TemporaryDirectory(dir='.')\n", "inner.py"
    )
    job = record_ranks(folder, JOB, "--sanitize", "resources")
    assert job.status == 0, job.stderr
    return job


@pytest.fixture(scope="module")
def findings(job):
    return [one for one in job.findings() if one.kind != "straggler"]  # a busy machine makes those


@pytest.mark.parametrize(
    ("marker", "words"),
    [
        ("# each step", "leaks 1 file a step"),
        ("# batches", "leaks 1 block of shared memory a step"),
        ("# never closed", "left 1 file open"),
        ("# finalized file", "left 1 file open"),
        ("# finalized socket", "left 1 socket open"),
        ("# never removed", "left 1 temporary directory behind"),
        ("# never unlinked", "left 1 block of shared memory behind"),
        ("# never joined", "left 3 threads running"),
        ("# never awaited", "left 1 async collective without a wait"),
    ],
)
def test_each_leftover_has_its_line(job, findings, marker, words):
    (finding,) = [one for one in findings if one.locations[0].line == job.line(marker)]
    assert (finding.kind, words in finding.summary) == ("resource_leak", True), finding.summary
    assert ("finalizer" in "".join(finding.evidence)) == ("finalized" in marker)


def test_growth_comes_first_and_the_careful_rank_is_not_blamed(findings):
    assert [" leaks " in one.summary for one in findings] == [True] * 2 + [False] * 8
    assert {one.culprits for one in findings} == {(1,)}
    assert re.search(r"its limit of [\d,]+ descriptors in about", findings[0].evidence[-1])


def test_the_bytes_of_leaked_blocks_are_part_of_their_finding(findings):
    (finding,) = [one for one in findings if "shared memory a step" in one.summary]
    assert re.search(r"Its shared memory grew by [\d.]+ MiB", "".join(finding.evidence))


def test_an_import_is_given_as_a_chain(job, findings):
    (finding,) = [one for one in findings if one.locations[0].file.endswith("inner.py")]
    chain = f"job.py:{job.line('# imports')} -> outer.py:1 -> inner.py:2"
    assert any(line.endswith(chain) for line in finding.evidence), finding.evidence
    assert not any("importlib" in frame.file for frame in finding.locations[0].stack)


def test_what_a_library_or_a_daemon_leaves_is_only_a_hint(job):
    (hint,) = [one for one in job.findings("info") if "left resources" in one.summary]
    assert "1 thread" in "".join(hint.evidence)


def test_running_out_of_descriptors_names_the_line_that_holds_most(tmp_path):
    source = """
    import resource, rankscope
    resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
    with rankscope.profile("dumps", sanitize=["resources"]):
        few = [open(__file__) for _ in range(5)]
        most = [open(__file__) for _ in range(70)]  # most
        last = [open(__file__) for _ in range(70)]
    """
    job = run_script(tmp_path, source)
    (crash,) = job.findings()
    table = crash.evidence[crash.evidence.index("Most of rank 0's descriptors were held by:") + 1]
    assert re.match(rf" *70 files +job.py:{job.line('# most')} ", table)


def test_a_file_that_is_named_by_keyword_is_followed(tmp_path):
    source = """
    import rankscope
    with rankscope.profile("dumps", sanitize=["resources"]):
        kept = open(file=__file__)  # by keyword
    """
    job = run_script(tmp_path, source)
    assert [one.locations[0].line for one in job.findings()] == [job.line("# by keyword")]


def test_descriptors_and_threads_are_watched_without_the_sanitizer(tmp_path):
    source = """
    import os, threading, rankscope

    def hold(own_memory):
        threading.Event().wait()

    with rankscope.profile("dumps") as recording:
        for step in range(40):
            os.pipe()
            threading.Thread(target=hold, args=[b"x" * 600_000], daemon=True).start()
            recording.step()
    """
    descriptors, threads = run_script(tmp_path, source).findings()
    assert descriptors.summary == "Rank 0 leaks 2 descriptors a step"
    assert threads.summary == "Rank 0 leaks 1 thread a step"
    assert "led to the like of pipe:[" in descriptors.evidence[1]
