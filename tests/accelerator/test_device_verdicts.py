"""Faults on a device, where the host that stands still is seldom the one at fault."""

import pytest
from support.accelerator import record_on_device
from support.real_faults import HANG, check

TRAINING = """
def train(rank, world, each_step, steps=400, timeout=600):
    join(rank, world, timeout)
    weight = torch.nn.Parameter(torch.ones(4, device=device))
    optimizer = torch.optim.SGD([weight], lr=0.1)
    for step in range(steps):
        each_step(step, weight.data)
        dist.all_reduce(weight.data, async_op=True).wait()  # reduces
        optimizer.step()  # steps
        if rank == 0:
            weight[0].item()
    torch.accelerator.synchronize()
    dist.barrier()

def main(rank, world):
    train(rank, world, lambda step, tensor: each_step(rank, step, tensor), **OPTIONS)
"""


def record(folder, source, *options, ranks=2, **settings):
    source = f"{TRAINING}\nOPTIONS = {settings}\n{source}"
    return record_on_device(folder, source, *(options or HANG), ranks=ranks)


@pytest.mark.parametrize("syncs", [False, True])
def test_a_stuck_kernel_is_named_with_the_lines_that_queued_it(tmp_path, syncs):
    source = f"""
def each_step(rank, step, tensor):
    kernel(3600 * ((rank, step) == (1, 5)))
    {syncs} and tensor[0].item()  # syncs
"""
    job = record(tmp_path, source)
    finding = check(job, "stall", (1,), 5, "# syncs" if syncs else "# reduces")
    assert "device of rank 1 is stuck" in finding.summary and job.status == 124
    assert finding.locations[1].line == job.line("# steps")


def test_a_stuck_host_is_named_though_its_peers_hosts_are_far_ahead(tmp_path):
    source = """
def each_step(rank, step, tensor):
    time.sleep(3600 * ((rank, step) == (1, 5)))  # culprit
"""
    finding = check(record(tmp_path, source, ranks=3), "stall", (1,), 5)
    assert "device" not in finding.summary and finding.victims == (0, 2)


def test_a_watchdogs_timeout_makes_a_victim(tmp_path):
    source = """
def each_step(rank, step, tensor):
    kernel(3600 * ((rank, step) == (1, 5)))
"""
    job = record(tmp_path, source, "--hang-after", "600", timeout=5)
    assert "device" in check(job, "stall", (1,), 5, None).summary


def test_a_device_error_on_the_watchdogs_thread_is_that_ranks_crash(tmp_path):
    source = """
def each_step(rank, step, tensor):
    if (rank, step) == (1, 5):
        kernel(1)
        accelerator.faulty_kernel()
        dist.all_reduce(tensor)
        time.sleep(3600)
"""
    job = record(tmp_path, source, "--hang-after", "600")
    assert "illegal memory access" in check(job, "crash", (1,), line=None).summary


def test_devices_that_use_two_groups_in_opposite_order_are_a_deadlock(tmp_path):
    source = """
import functools
other = functools.cache(dist.new_group)
def each_step(rank, step, tensor):
    if (rank, step) == (1, 5):
        dist.all_reduce(tensor)  # culprit
    dist.all_reduce(tensor, group=other())
    if (rank, step) != (1, 5):
        dist.all_reduce(tensor)
"""
    check(record(tmp_path, source), "deadlock", (1,), 5)


def test_hosts_that_wait_for_a_new_communicator_are_victims(tmp_path):
    source = """
def each_step(rank, step, tensor):
    time.sleep(3600 * (rank == 1))  # culprit
    dist.broadcast(tensor, 1)
"""
    check(record(tmp_path, source), "stall", (1,), 0)


def test_a_skipped_new_group_shows_in_the_groups_first_call(tmp_path):
    source = """
def each_step(rank, step, tensor):
    if rank > 0:
        dist.new_group([1, 2])
    dist.all_reduce(tensor, group=dist.new_group())  # culprit
"""
    check(record(tmp_path, source, ranks=3), "mismatch", (0,))


def test_while_one_device_works_the_others_may_wait_for_any_time(tmp_path):
    source = """
def each_step(rank, step, tensor):
    for _ in range(70 * ((rank, step) == (1, 2))):
        kernel(0.1)
        tensor[0].item()
"""
    job = record(tmp_path, source, "--hang-after", "4", "--abort-on-hang", steps=4)
    assert (job.status, job.findings("error")) == (0, []) and "STALL" not in job.stderr
