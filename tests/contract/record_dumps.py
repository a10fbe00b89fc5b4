"""Records the dumps that every later release must open. Never replace those that are kept.

usage: python tests/contract/record_dumps.py NEW_FOLDER

The jobs run under /srv, in namespaces of their own, so that the dumps show nothing of this machine.
The GPU's records come from the stand-ins of tests/gpu and tests/memory.
"""

import gzip
import runpy
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(TESTS))

from support import gpu_standins, jobs  # noqa: E402

from rankscope import _native  # noqa: E402

OPTIONS_OF = {
    "mismatch": "",
    "crash": "",
    "nan": "--sanitize nan",
    "race": "--sanitize race",
    "drift": "--sanitize drift --disable scopes,allocations",  # its many steps would be large
    "leak": "--sanitize leaks,resources",
}
BOOT_ID = Path("/proc/sys/kernel/random/boot_id")

ENTER = f"""
mount --bind "$1" /srv && mount --bind "$2" /srv/python && mount --bind "$3" /srv/site-packages &&
mount --bind /srv/boot_id {BOOT_ID} && hostname node0 && ip link set lo up && cd /srv/job &&
shift 3 && "$@"; exit $?
"""
VARIABLES = {
    "PATH": "/srv/bin:/srv/python/bin:/usr/sbin:/usr/bin:/sbin:/bin",
    "HOME": "/srv",
    "LD_LIBRARY_PATH": "/srv/python/lib",
    "PYTHONPATH": "/srv/own/site-packages:/srv/site-packages",
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "RANKSCOPE_DUMP_MIB": "4",
}


def lay_out(srv):
    for folder in ("python", "site-packages", "bin"):
        (srv / folder).mkdir()
    (srv / "boot_id").write_text("00000000-0000-0000-0000-000000000000\n")
    package = srv / "own/site-packages/rankscope"
    shutil.copytree(TESTS.parent / "rankscope", package)
    for name in ("flight_recorder", "profiler", "sanitizer", "tui"):
        installed_as = f"rankscope_{name}"
        shutil.copytree(TESTS.parent / name / installed_as, package.with_name(installed_as))
    shutil.copy(_native.__file__, package)
    shutil.copy(Path(sysconfig.get_path("scripts"), "py-spy"), srv / "bin")
    shutil.copytree(TESTS / "contract/jobs", srv / "job")
    (srv / "job/launcher.py").write_text(jobs.RANKS_SCRIPT)


def run(srv, *words, **variables):
    unshare = [
        "unshare",
        "--map-root-user",
        "--uts",
        "--net",
        "--pid",
        "--kill-child",
        "--mount-proc",
    ]
    folders = [srv, sys.base_prefix, sysconfig.get_path("purelib")]
    (srv / "job/store").unlink(missing_ok=True)
    command = [*unshare, "sh", "-c", ENTER, "sh", *folders, "python3", *words]
    subprocess.run(command, env=VARIABLES | variables, check=False)


def record_ranks(srv, script, *options, **variables):
    job = ["python3", "launcher.py", "2", f"/srv/job/{script}"]
    run(srv, "-m", "rankscope", "run", *options, "--", *job, **variables)


def record_gpu(srv):
    torch_cuda = [gpu_standins.SOURCES / "torch_cuda_standin.cpp"]
    built = {
        "DRIVER": gpu_standins.driver_library(),
        "CUPTI": gpu_standins.cupti_library(13),
        "TORCH_CUDA": gpu_standins.library("plain", "libtorch_cuda.so", torch_cuda),
    }
    libraries = {name: str(path) for name, path in built.items()}
    for script, test in (
        ("kernels", "gpu/test_gpu_sources"),
        ("memory", "memory/test_cuda_memory"),
    ):
        (srv / f"job/{script}.py").write_text(runpy.run_path(f"{TESTS / test}.py")["JOB"])
    run(srv, "kernels.py", RANKSCOPE_DISABLE="watcher", **libraries)
    run(srv, "memory.py", RANKSCOPE_DISABLE="watcher", RANKSCOPE_SANITIZE="leaks")


def keep(content, path):
    here = (TESTS.parent, sys.prefix, sys.base_prefix, socket.gethostname(), BOOT_ID.read_text())
    for private in (str(one).strip() for one in here if len(str(one)) > 4):
        assert private.encode() not in content, f"{path} would hold {private}"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(content, mtime=0))


def main(target):
    target.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        srv = Path(scratch)
        lay_out(srv)
        record_ranks(srv, "stall.py", "-o", "stall", "--hang-after", "30", "--abort-on-hang")
        for fault, options in OPTIONS_OF.items():
            record_ranks(
                srv, "faults.py", *f"-o faults --detail off {options}".split(), FAULT=fault
            )
        run(srv, "-m", "rankscope", "pack", "faults", "-o", "faults.tar.gz")
        record_gpu(srv)
        keep(gzip.decompress((srv / "job/faults.tar.gz").read_bytes()), target / "faults.tar.gz")
        folders = {"stall": "stall", "gpu_kernels": "crashed", "gpu_memory": "dumps/crash"}
        for name, folder in folders.items():
            for rank, dump in enumerate(sorted((srv / "job" / folder).glob("*.rsdump"))):
                keep(dump.read_bytes(), target / name / f"{rank}.rsdump.gz")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
