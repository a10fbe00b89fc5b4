"""`summary` and `diff` as a user runs them."""

import io

import pytest
from support.command_line import rankscope_cli
from support.jobs import record_ranks, record_script
from support.profiles import build_run, each_step
from support.samples import shared

import rankscope
from rankscope_profiler.diff.comparison import compare
from rankscope_profiler.diff.text import print_comparison
from rankscope_profiler.summary.overview import summarize
from rankscope_profiler.summary.text.summary import print_summary

JOB = """
import time, torch

class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, index):
        time.sleep(0.08)
        return torch.ones(8)

def main(rank, world_size):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(torch.nn.Linear(8, 8)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for batch in torch.utils.data.DataLoader(Slow()):  # LOAD
        time.sleep(0.15 * rank)
        model(batch).sum().backward()
        optimizer.step()
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    job = record_ranks(tmp_path_factory.mktemp("job"), JOB)
    assert job.status == 0, job.stderr
    return job


def test_a_recorded_job_is_summarized(job):
    summary = rankscope_cli("summary", job.dumps, "--json").json()
    assert summary == rankscope.summary(job.load())
    assert summary["waited_for"]["rank"] == 1
    first = summary["ranks"][0]
    assert (first["steps"]["count"], first["steps"]["sampled"], first["gpu"]) == (15, 5, None)
    assert all(first["steps"]["breakdown"].values())
    assert {one["name"]: one["count"] for one in first["operators"]}["aten::addmm"] == 6
    assert any(one["name"].endswith(".0") for one in first["modules"])
    assert 1 in {part["rank"] for part in summary["critical_path"]["parts"]}


def test_the_text_gives_the_answers_first_and_labels_samples(job):
    text = rankscope_cli("summary", job.dumps).stdout
    assert text.startswith("STRAGGLER")
    assert "\nThe other ranks wait for rank 1\n" in text
    assert f"job.py:{job.line('# LOAD')} in main." in text
    assert f"At job.py:{job.line('0.08')} in __getitem__:\n    time.sleep(0.08)" in text
    assert "forward (from 5 sampled steps)" in text
    assert "Steps of rank 0" in rankscope_cli("summary", job.dumps, "--rank", 0).stdout


def test_a_run_does_not_differ_from_itself(job):
    reply = rankscope_cli("diff", job.dumps, job.dumps, "--threshold", "0%", "--json")
    assert (reply.status, reply.json()["regressions"], reply.json()["undecided"]) == (3, [], True)
    assert reply.json() == rankscope.diff(job.load(), job.load(), threshold=0)
    reply = rankscope_cli("diff", job.dumps, job.dumps, "--threshold", "1000")
    assert reply.status == 0
    assert reply.stdout.startswith("No clear change in the step")


def test_the_threshold_fails_only_a_slower_run():
    names = ("v100_ns_resolution", "a100_cuda_graphs_nccl")
    quick, slow = (shared(f"data/kineto/{name}.json.gz") for name in names)
    reply = rankscope_cli("diff", quick, slow, "--threshold", 5, "--json")
    assert (reply.status, reply.json()["regressions"]) == (1, ["time"])
    assert rankscope_cli("diff", slow, quick, "--threshold", 5).status == 0


@pytest.mark.parametrize(
    ("command", "options", "message"),
    [
        ("summary", ["--rank", 5], "there is no rank 5: the input holds ranks 0-1"),
        ("summary", ["--top", 0], "not a number from 1 up"),
        ("diff", ["other", "--threshold", "nan"], "not a percentage"),
        ("diff", ["absent"], "absent"),
    ],
)
def test_bad_usage_is_explained(job, command, options, message):
    reply = rankscope_cli(command, job.dumps, *options)
    assert (reply.status, reply.stdout) == (2, "")
    assert message in reply.stderr


def test_names_from_a_file_stay_text():
    def run_taking(length):
        def fill(rank, start, step):
            rank.host("[red]op\x1b[2J", start, start + length)

        return build_run(each_step(fill, [1000] * 5))

    summary, diff = io.StringIO(), io.StringIO()
    print_summary(summarize(run_taking(100)), summary, None, 5)
    print_comparison(compare(run_taking(100), run_taking(900)), diff, 5, None)
    for text in (summary.getvalue(), diff.getvalue()):
        assert "[red]op\\x1b[2J" in text
        assert "\x1b" not in text


ATTEMPT = """
import os, time, torch
optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)], lr=0.1)
for _ in range(int(os.environ["STEPS"])):
    optimizer.step()
assert not os.environ["CRASH"], "out of luck"
"""


def test_two_attempts_of_one_folder_are_compared_and_a_crash_opens_the_summary(tmp_path):
    first = record_script(tmp_path, ATTEMPT, env={"STEPS": "30", "CRASH": ""})
    assert "holds one attempt" in rankscope_cli("diff", first.dumps).stderr
    record_script(tmp_path, ATTEMPT, env={"STEPS": "9", "CRASH": "yes"})
    counts = [
        rankscope.summary(rankscope.load(first.dumps, attempt=number))["ranks"][0]["steps"]["count"]
        for number in (1, 2)
    ]
    note = "From {} ordinary steps before and {} after"
    assert note.format(*counts) in rankscope_cli("diff", first.dumps).stdout
    backwards = rankscope_cli("diff", first.dumps, "--attempts", "2,1").stdout
    assert note.format(*counts[::-1]) in backwards
    headline = rankscope_cli("summary", first.dumps).stdout.splitlines()[0]
    assert headline.startswith("CRASH at step 9")
    assert "AssertionError" in headline


@pytest.mark.parametrize(
    "call",
    [
        lambda run: rankscope.load(7),
        lambda run: rankscope.profile(7),
        lambda run: rankscope.analyze("dumps"),
        lambda run: rankscope.summary("dumps"),
        lambda run: rankscope.summary(run, steps="1-2"),
        lambda run: rankscope.summary(run, steps=7),
        lambda run: rankscope.diff(run, None),
        lambda run: rankscope.diff(run, run, threshold="5"),
        lambda run: rankscope.export(run, None),
    ],
)
def test_a_wrong_argument_is_a_value_error(call):
    with pytest.raises(ValueError, match=r"must be|expected"):
        call(build_run(lambda rank: rank.step(1, 0, 10)))
