"""Builds the stand-ins in tests/gpu/native, and talks to the process that hosts them."""

import fcntl
import functools
import json
import os
import shutil
import subprocess
import sys
import time

import rankscope
from rankscope.core.capture.settings import DETAILS
from support.samples import ROOT

# They are unpacked under build/ and not installed, so torch can never load them.
WHEELS = {
    12: ["nvidia-cuda-cupti-cu12==12.8.90", "nvidia-cuda-runtime-cu12==12.8.90"],
    13: ["nvidia-cuda-cupti==13.0.85", "nvidia-cuda-runtime==13.0.96"],
}
COMPILER_HEADERS = "nvidia-cuda-crt==13.0.88"  # CUDA 12 has them only in a 40 MB wheel
BUILD = ROOT / "build/gpu-standins"
SOURCES = ROOT / "tests/gpu/native"
SHIPPED = [
    path
    for folder in ("recorder", "cupti", "nccl")
    for path in sorted((ROOT / "native" / folder).glob("*.cpp"))
    if path.name != "bindings.cpp"
]
LONGEST_WAIT_S = 60


@functools.cache
def toolkit(major):
    folder = BUILD / f"cuda{major}"
    wheels = [*WHEELS[major], COMPILER_HEADERS]
    BUILD.mkdir(parents=True, exist_ok=True)
    with (BUILD / f"cuda{major}.txt").open("a+") as unpacked:
        fcntl.flock(unpacked, fcntl.LOCK_EX)
        unpacked.seek(0)
        if unpacked.read().split() != wheels:
            shutil.rmtree(folder, ignore_errors=True)
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target"]
            subprocess.run([*pip, folder, *wheels], check=True)
            unpacked.truncate(0)
            unpacked.write("\n".join(wheels))
    return folder


def real_cupti(major):
    return next(toolkit(major).glob(f"nvidia/*/lib/libcupti.so.{major}"))


def cuda_flags(major):
    includes = sorted(toolkit(major).glob("nvidia/*/include"))
    return [f"-isystem{one}" for one in includes] + [f'-DREAL_CUPTI="{real_cupti(major)}"']


def compile_cpp(*arguments):
    command = [os.environ.get("CXX", "c++"), "-std=c++17", f"-I{ROOT}/native", f"-I{SOURCES}"]
    done = subprocess.run([*command, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def build(name, sources, *flags):
    """Rebuilds only after a change to any source that it could depend on."""
    target = BUILD / name
    inputs = [__file__, *sources, *SOURCES.glob("*.h"), *ROOT.glob("native/*/*.h")]
    if not target.exists() or target.stat().st_mtime < max(map(os.path.getmtime, inputs)):
        target.parent.mkdir(parents=True, exist_ok=True)
        # As one unit, which reads the standard headers once and not a dozen times.
        others = [f"-include{source}" for source in sources[1:]]
        compile_cpp("-g1", *others, *sources[:1], *flags, "-pthread", "-ldl", "-o", target)
    return target


def library(folder, name, sources, *flags):
    return build(f"{folder}/{name}", sources, "-shared", "-fPIC", f"-Wl,-soname,{name}", *flags)


def _sanitized(sanitizer):
    return [f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all"] if sanitizer else []


def cupti_library(major, sanitizer=""):
    sources = [SOURCES / "cupti_standin.cpp"]
    flags = [*cuda_flags(major), *_sanitized(sanitizer)]
    return library(sanitizer or "plain", f"libcupti.so.{major}", sources, *flags)


def driver_library():
    return library("plain", "libcuda.so.1", [], "-xc++", os.devnull)


def wait_until(condition):
    deadline = time.monotonic() + LONGEST_WAIT_S
    while not condition():
        assert time.monotonic() < deadline, "it did not happen"
        time.sleep(0.01)


class Host:
    """tests/gpu/native/host.cpp, recording rank 0 of 1. A sanitizer's report fails the test."""

    def __init__(self, folder, sanitizer, major):
        self.folder, self.sanitizer, self.major = folder, sanitizer, major
        program = build(
            f"{sanitizer}/host", [SOURCES / "host.cpp", *SHIPPED], *_sanitized(sanitizer)
        )
        self._errors = folder / "stderr.txt"
        with self._errors.open("w") as errors:
            self._process = subprocess.Popen(
                [program], stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors, text=True
            )

    def __call__(self, *words):
        print(*words, file=self._process.stdin, flush=True)
        answer = self._process.stdout.readline().strip()
        assert answer, self._errors.read_text()
        return int(answer) if answer.lstrip("-").isdecimal() else answer

    def play(self, commands):
        """Many commands for the stand-in libcupti, without a round trip for each."""
        script = self.folder / "commands.txt"
        script.write_text("\n".join(commands))
        self("play", script)

    def record(self, detail="always"):
        group = self("record", self.folder / "rank0.rsdump", DETAILS.index(detail))
        process = {"token": "host", "rank": 0, "world_size": 1, "standing": 2}
        members = {"name": "0", "members": [0], "generation": 0, "description": "default_pg"}
        self("fact", json.dumps({"kind": "process", **process}))
        self("fact", json.dumps({"kind": "group", "id": group, **members}))

    def load_cupti(self):
        assert self("load", driver_library()) == 0
        assert self("load", cupti_library(self.major, self.sanitizer)) == 0

    def load(self):
        return rankscope.load(self.folder / "rank0.rsdump")

    def kill(self):
        self._process.kill()
        self._process.wait()

    def close(self):
        self._process.communicate(timeout=LONGEST_WAIT_S)
        assert self._errors.read_text() == ""
