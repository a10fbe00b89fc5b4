"""What recording costs: a ring write, and a collective."""

import contextlib
import os
import statistics
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from measuring import (
    added_time,
    interleave,
    paired_ratio,
    pin_to_one_core,
    printed_columns,
    report,
    report_ratio,
    timed,
)

import rankscope

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.native_programs import build_with_recorder

PAIRS = 300


def ring_write(scratch: Path) -> None:
    source = Path(__file__).with_name("ring_write.cpp")
    program = build_with_recorder(source, scratch / "ring_write", "-O3")
    ring, bare = printed_columns([program, scratch / "ring"])
    what = f"ring write ({statistics.median(ring):.0f} ns) / clock read and store"
    report_ratio(what, paired_ratio(ring, bare), 2)


@contextlib.contextmanager
def empty_kernel() -> Iterator[None]:
    operator = torch.ops.c10d.allreduce_.default
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
    library = torch.library.Library("c10d", "IMPL")
    library.impl(
        "allreduce_",
        lambda keyset, *args: operator.redispatch(keyset & below, *args),
        "BackendSelect",
        with_keyset=True,
    )
    yield
    library._destroy()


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


def collective(scratch: Path, calls: int, *, busy: bool) -> None:
    tensor = torch.ones(16)
    # Inside the recording, since one that ends beside other threads leaves its kernels in place.
    neighbour = busy_python_thread if busy else contextlib.nullcontext

    def within(context: Callable[[], contextlib.AbstractContextManager]) -> Callable[[], float]:
        def measure() -> float:
            with context(), neighbour():
                dist.all_reduce(tensor)
                return timed(lambda: [dist.all_reduce(tensor) for _ in range(calls)]) / calls

        return measure

    times = interleave(
        PAIRS,
        plain=within(contextlib.nullcontext),
        empty=within(empty_kernel),
        ours=within(lambda: rankscope.profile(scratch, detail="off")),
    )
    added = {name: added_time(times[name], times["plain"]) for name in ("empty", "ours")}
    plain_us, empty_us, ours_us = (
        statistics.median(one) * 1e6 for one in (times["plain"], *added.values())
    )
    figure = f"{plain_us:.0f} us, +{empty_us:.0f} us, +{ours_us:.0f} us"
    report(f"all_reduce{' beside a busy thread' * busy}: plain, empty kernel, ours", figure)
    if not busy:
        ratio = paired_ratio(added["ours"], [empty_us / 1e6] * PAIRS)
        report_ratio("  time that we add / time that an empty kernel adds", ratio, 2)
    else:
        report("  ours / empty kernel", paired_ratio(times["ours"], times["empty"]))


def main() -> None:
    pin_to_one_core()
    os.environ["RANKSCOPE_DISABLE"] = "watcher"  # another process, which is not pinned to a rank
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        ring_write(scratch)
        collective(scratch, 100, busy=False)
        collective(scratch, 2, busy=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
