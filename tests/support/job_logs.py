"""Pieces of job logs, in the words of torch and its launchers."""

import rankscope
from rankscope.core.model.outcome import outcome_of
from rankscope.core.model.process import Capability

LIBRARY = "/venv/lib/python3.11/site-packages/torch"
LOST_PEER = "RuntimeError: [gloo/transport/tcp/pair.cc:553] Connection closed by peer [10.0.0.2]:41"
GLOO_TIMEOUT = (
    "RuntimeError: [gloo/transport/tcp/unbound_buffer.cc:78] "
    "Timed out waiting 7000ms for recv operation to complete"
)


def _header(rank):
    return f"[rank{rank}]:[E804 14:20:31.105082348 ProcessGroupNCCL.cpp:757] "


def _label(rank, group, group_rank):
    name = "0(default_pg)" if group == 0 else group
    return (
        f"[PG ID {min(group, 1)} PG GUID {name} Rank {rank if group_rank is None else group_rank}]"
    )


def timeout(rank, seq, op="ALLREDUCE", *, group=0, group_rank=None, elements=64):
    return (
        f"{_header(rank)}[Rank {rank if group_rank is None else group_rank}] Watchdog caught "
        f"collective operation timeout: WorkNCCL(SeqNum={seq}, OpType={op}, NumelIn={elements}, "
        f"NumelOut={elements}, Timeout(ms)=600000) ran for 600017 milliseconds before timing out.\n"
        f"{_header(rank)}{_label(rank, group, group_rank)}  failure detected by watchdog at work "
        f"sequence id: {seq} PG status: last enqueued work: {seq}, last completed work: {seq - 1}\n"
    )


def call_stack(rank):
    return (
        f"{_header(rank)}Stack trace of the failed collective: \n"
        f"#0 all_reduce from {LIBRARY}/distributed/distributed_c10d.py:3245\n"
        "#1 mean_loss from /srv/train.py:88\n\n"
    )


def dump_signal(rank, enqueued, completed):
    return (
        f"{_header(rank)}{_label(rank, 0, None)} Received a dump signal due to a collective timeout"
        " from  rank 0 and we will try our best to dump the debug info. Last enqueued NCCL work: "
        f"{enqueued}, last completed NCCL work: {completed}.This is most likely caused by ...\n"
    )


def prefixed(prefix, text):
    return "".join(prefix + line for line in text.splitlines(keepends=True))


def traceback(error, rank=None, *, outermost="<module>", inside=None):
    """`inside` is the function of torch.distributed in which it was raised."""
    text = (
        "Traceback (most recent call last):\n"
        f'  File "/srv/train.py", line 64, in {outermost}\n    main()\n'
        '  File "/srv/train.py", line 41, in step\n    work(batch)\n    ^^^^^^^^^^^\n'
    )
    if inside:
        text += f'  File "{LIBRARY}/distributed/distributed_c10d.py", line 9, in {inside}\n'
    return prefixed("" if rank is None else f"[rank{rank}]: ", f"{text}{error}\n")


def torchrun_fails(codes, *, first_rank=0, launcher=900, summary=True):
    """`codes` maps local ranks to exit codes, the first to be seen first."""
    log = f"0804 14:21:33.020000 {launcher} torch/distributed/elastic/multiprocessing/api.py:10]"
    pids = {local: launcher + 10 + local for local in codes}
    root, *others = codes
    text = "".join(f"W{log} Sending process {pids[one]} closing signal SIGTERM\n" for one in others)
    text += f"E{log} failed (exitcode: {codes[root]}) local_rank: {root} (pid: {pids[root]}) of x\n"
    if not summary:
        return text
    text += (
        'Traceback (most recent call last):\n  File "/venv/bin/torchrun", line 8, in <module>\n'
        "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: \n======\n"
    )
    for local in (*others, root):
        text += (
            f"[0]:\n  host      : node{first_rank}\n"
            f"  rank      : {first_rank + local} (local_rank: {local})\n"
            f"  exitcode  : {codes[local]} (pid: {pids[local]})\n  error_file: <N/A>\n"
        )
    return text


def py_spy(pid, arguments, *frames):
    stack = "".join(f"    {frame}\n" for frame in (*frames, "<module> (train.py:150)"))
    return (
        f"Process {pid}: python train.py {arguments}\nPython v3.11.9 (/usr/bin/python3.11)\n\n"
        f'Thread {pid} (idle): "MainThread"\n{stack}Thread {pid + 50} (idle)\n\n'
    )


SEGFAULT = """Fatal Python error: Segmentation fault

Current thread 0x00007f52a81b3b80 (most recent call first):
  File "/srv/decode.py", line 23 in read_frame
  File "/srv/train.py", line 47 in <module>

Thread 0x00007f51c37fe6c0 (most recent call first):
  File "/usr/lib/python3.11/threading.py", line 331 in wait
"""

ADDRESS_ERROR = """\
==4121==ERROR: AddressSanitizer: heap-use-after-free on address 0x60 at pc 0x7f bp 0x7
READ of size 8 at 0x602000000010 thread T0
    #0 0x7f87f2a113c2 in lookup(int) /srv/ext/table.cpp:52:9
    #1 0x55d0a81c71b3 in cfunction_call (/venv/bin/python3.11+0x1f71b3)

freed by thread T0 here:
    #0 0x7f88d14b4887 in free (/usr/lib/libasan.so.6+0xb61e7)
"""

LEAK = """==15020==ERROR: LeakSanitizer: detected memory leaks

Direct leak of 2048 byte(s) in 2 object(s) allocated from:
    #0 0x7f88d14b4887 in __interceptor_malloc ../../src/libsanitizer/asan/asan_malloc_linux.cpp:145
    #1 0x7f87f2a113c2 in make_table {place}

SUMMARY: AddressSanitizer: 2048 byte(s) leaked in 2 allocation(s).
"""

KERNEL_ERROR = """========= Invalid __global__ read of size 4 bytes
=========     at gather_rows(float *, int)+0x1b0 in rows.cu:38
=========     by thread (64,0,0) in block (31,0,0)
=========     Address 0x7f20c4a0fa00 is out of bounds
=========         Host Frame: forward in /srv/ops.py:19
=========
"""

DEVICE_ASSERT = (
    "../aten/src/ATen/native/cuda/Indexing.cu:1289: indexSelectLargeIndex: block: [4,0,0], "
    "thread: [96,0,0] Assertion `srcIndex < srcSelectDimSize` failed.\n"
)

CPP_FRAMES = f"""\
Exception raised from check at ../c10/cuda/CUDAException.cpp:44 (most recent call first):
frame #0: c10::Error::Error(c10::SourceLocation) + 0x57 (0x7f3ae00902c7 in {LIBRARY}/lib/libc10.so)
frame #1: <unknown function> + 0xb8 (0x7f3a830e07bc in /lib/libstdc++.so.6)

"""

STALL = (
    "world size 4\n"
    + "".join(timeout(rank, 812) + call_stack(rank) for rank in (0, 3, 1))
    + dump_signal(2, 811, 811)
    + torchrun_fails({0: -6, 1: -15, 2: -15, 3: -15})
)
CRASH = traceback("KeyError: 'label'", 1) + traceback(LOST_PEER, 0) + torchrun_fails({0: 1, 1: 1})

TORCHRUN_STARTS = (
    "W0804 14:00:00.1 900 torch/distributed/run.py:7] Setting OMP_NUM_THREADS environment "
    "variable for each process to be 1 in default\n"
)


def steps(count, total=900):
    return "".join(f"step {step}/{total} loss 0.{step}\n" for step in range(1, count + 1))


def deepspeed(*messages):
    return "".join(
        f"[2025-05-06 07:00:00,120] [INFO] [launch.py:1:main] {text}\n" for text in messages
    )


def deepspeed_starts(pids, *, node=0, nodes=1):
    spawned = "process {} spawned with command: ['python', 'train.py', '--local_rank={}']"
    return deepspeed(
        "WORLD INFO DICT: {'localhost': [0, 1]}",
        f"nnodes={nodes}, num_local_procs={len(pids)}, node_rank={node}",
        *(spawned.format(pid, local) for local, pid in enumerate(pids)),
    )


def deepspeed_succeeds(pids):
    return deepspeed(*(f"Process {pid} exits successfully." for pid in pids))


def deepspeed_fails(code):
    return deepspeed(
        "Killing subprocess 70", f"['a.py', '--local_rank=1'] exits with return code = {code}"
    )


def cancelled(reason="", at="2025-05-06T16:10:07"):
    return f"slurmstepd: error: *** JOB 31 ON n1 CANCELLED AT {at} {reason} ***\n"


def banner(text):
    return f"{'-' * 74}\n{text}\n{'-' * 74}\n"


def nccl_error(rank):
    return (
        f"{_header(rank)}[Rank {rank}] Collective WorkNCCL(SeqNum=9, OpType=ALLREDUCE, NumelIn=1, "
        "NumelOut=1, Timeout(ms)=600000) raised the following async exception: NCCL error: remote "
        "process exited or there was a network error\n"
    )


def follows_failure(run):
    return any(Capability.AFTER_FAILURE in rank.capabilities for rank in run)


def verdict(path, text):
    """The outcome, the kind of each error with its culprits, and all that the first one says."""
    path.write_text(text)
    run = rankscope.load(path)
    errors = [finding for finding in rankscope.analyze(run) if finding.severity == "error"]
    blamed = [(error.kind, list(error.culprits)) for error in errors]
    said = "\n".join((errors[0].summary, *errors[0].evidence)) if errors else ""
    return outcome_of(run).result.value, blamed, said
