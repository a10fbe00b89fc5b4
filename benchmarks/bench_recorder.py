"""What recording costs: a ring write, a collective, and a DDP step beside a busy thread."""

import contextlib
import os
import statistics
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from measuring import (
    interleave_for,
    paired_ratio,
    pin_to_one_core,
    printed_columns,
    report,
    report_ratio,
    step_seconds,
    timed,
)
from torch.nn.parallel import DistributedDataParallel
from workloads import settled_recording

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.native_programs import build_with_recorder

CALLS, BUCKETS = 2000, 16


def ring_write(scratch: Path) -> None:
    source = Path(__file__).with_name("ring_write.cpp")
    program = build_with_recorder(source, scratch / "ring_write", "-O3")
    ring, bare = printed_columns([program, scratch / "ring"])
    what = f"ring write ({statistics.median(ring):.0f} ns) / clock read and store"
    report_ratio(what, paired_ratio(ring, bare), 2)


@contextlib.contextmanager
def busy_python_thread() -> Iterator[None]:
    stop = threading.Event()

    def spin() -> None:
        while not stop.is_set():
            pass

    thread = threading.Thread(target=spin)
    thread.start()
    yield
    stop.set()
    thread.join()


def report_against_plain(what: str, times: dict[str, list[float]], target: float) -> None:
    plain = times["plain"]
    report_ratio(what, paired_ratio(times["ours"], plain), target)
    report(f"  control: none / none, {len(plain)} rounds", paired_ratio(times["control"], plain))


def collective(folder: str) -> None:
    """Processor time, of gloo's worker too."""
    tensor = torch.ones(16)

    def plain() -> float:
        return step_seconds(lambda: dist.all_reduce(tensor), CALLS)

    def recorded() -> float:
        with settled_recording(folder, lambda: dist.all_reduce(tensor)):
            return plain()

    def without(source: str) -> float:
        with mock.patch.dict(os.environ, RANKSCOPE_DISABLE=f"watcher,{source}"):
            return recorded()

    times = interleave_for(
        40,
        plain=plain,
        control=plain,
        ours=recorded,
        hook=lambda: without("scopes"),
        scopes=lambda: without("collectives"),
    )
    plain_us = statistics.median(times["plain"]) * 1e6
    report_against_plain(f"one-rank all_reduce of {plain_us:.0f} us, recorded / not", times, 1.3)
    for name, what in (("hook", "the hook"), ("scopes", "gloo's telling of starts and ends")):
        report(f"  only {what}", paired_ratio(times[name], times["plain"]))


def ddp_beside_a_busy_thread(folder: str) -> None:
    """Wall time, most of which goes to waiting for the GIL."""
    layers = [torch.nn.Linear(256, 256, bias=False) for _ in range(BUCKETS)]
    model = DistributedDataParallel(torch.nn.Sequential(*layers), bucket_cap_mb=0.2)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-5, foreach=True)
    batch = torch.ones(64, 256)

    def step() -> None:
        optimizer.zero_grad()
        model(batch).sum().backward()
        optimizer.step()

    def plain() -> float:
        step()
        # Inside the recording, since one that ends beside other threads leaves its kernels.
        with busy_python_thread():
            return timed(step)

    def recorded() -> float:
        with settled_recording(folder, step):
            return plain()

    step()
    times = interleave_for(60, plain=plain, control=plain, ours=recorded)
    step_ms = statistics.median(times["plain"]) * 1e3
    what = f"DDP step of {step_ms:.0f} ms beside a busy thread, recorded / not"
    report_against_plain(what, times, 1.03)


def main() -> None:
    torch.set_num_threads(1)
    os.environ["RANKSCOPE_DISABLE"] = "watcher"  # another process, which each round would start
    with tempfile.TemporaryDirectory() as folder:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        ddp_beside_a_busy_thread(f"{folder}/ddp")
        dist.destroy_process_group()
        pin_to_one_core()  # before the next group's workers start, which inherit it
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        collective(f"{folder}/collective")
        ring_write(Path(folder))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
